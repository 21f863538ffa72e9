import argparse

import uvicorn

from examples.answer_service.app import app


class DrainingServer(uvicorn.Server):
    async def shutdown(self, sockets=None) -> None:
        # Uvicorn calls this on SIGTERM. Until the port closes, newcomers get a 503 and /metrics still works.
        await app.state.session.drain(timeout=30)
        await super().shutdown(sockets)


parser = argparse.ArgumentParser(description="Answer questions, with the LLM that LLM_URL names.")
parser.add_argument("--port", type=int, default=8000)
config = uvicorn.Config(app, port=parser.parse_args().port, access_log=False, timeout_graceful_shutdown=5)
DrainingServer(config).run()
