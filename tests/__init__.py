import os

# onnxruntime's official builds report their use to Microsoft, unless this is set when they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
