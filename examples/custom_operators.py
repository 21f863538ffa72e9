"""Operators of one's own on the device: one that works by blocks, and two that share an attached event.

Post leaves its input in a mailbox, which is a session variable, and Collect reads it on another stream.
No edge joins the two, so lowering gives them no event. They ask for one, and use it by themselves.
"""

import asyncio
import struct

import numpy as np

import asyncgert as ag
from asyncgert import ops


@ops.operator("Scale", domain="acme")
def scale(x, /, *, factor=1.0):
    return x * x.dtype.type(factor)


def tile_scale(context):
    rows = context.outputs[0].shape[0]
    step = max(1, -(-rows // context.cores))
    return ops.Tiling(block_dim=max(1, -(-rows // step)), data=struct.pack("q", step), atomic_clean=False)


def scale_block(work, index):
    [step] = struct.unpack_from("q", work.tiling.data)
    rows = slice(index * step, (index + 1) * step)
    np.multiply(work.inputs[0][rows], work.op.attrs["factor"], out=work.outputs[0][rows])


def launch_post(launch):
    launch.enqueue()
    launch.stream.copy(*launch.inputs, name="fill the mailbox")
    for event in launch.events:
        launch.stream.record(event)


def launch_collect(launch):
    for event in launch.events:
        launch.stream.wait(event)
    launch.enqueue()


ops.on_device(
    "Scale",
    domain="acme",
    shape=lambda op, x: x,
    tiling=tile_scale,
    block=scale_block,
    cache_key=lambda op, x: x.shape[0],  # the tiling depends only on the number of rows
)
ops.operator("Post", domain="acme")(lambda x, mailbox, /: x)
ops.on_device("Post", domain="acme", shape=lambda op, x, mailbox: x, launch=launch_post)
ops.operator("Collect", domain="acme")(lambda mailbox, /: mailbox)
ops.on_device("Collect", domain="acme", shape=lambda op, mailbox: mailbox, launch=launch_collect)


def build(*, with_event):
    request = {
        "_attached_resource_type": 0,
        "_attached_resource_name": "mailbox",
        "_attached_resource_reuse_key": "filled",
        "_attached_resource_required_flag": with_event,
    }
    shared = {"_attached_sync_res_info_list": [request]}
    model = ag.ComputeGraph("mail")
    x, mailbox = model.input("x", "float32", (48, 8)), model.variable("mailbox")
    tripled = model.op("Scale", x, domain="acme", attrs={"factor": 3.0})
    model.output("sent", model.op("Post", tripled, mailbox, domain="acme", attrs=shared))
    model.output("got", model.op("Collect", mailbox, domain="acme", attrs=shared | {"_stream_label": "side"}))
    return ag.lower(model, placement="device", streams=2)


async def deliver(x, *, with_event, seed=None):
    """Returns what Collect read, and the findings. There is one mailbox, so runs must not overlap."""
    device = ag.Device(check=True, seed=seed)
    async with ag.Session(device=device) as session:
        session.variables["mailbox"] = device.alloc(x.shape, name="mailbox")
        outputs = await session.run(build(with_event=with_event), {"x": x})
    return outputs["got"], device.findings


async def main():
    x = np.ones((48, 8), np.float32)
    for with_event in True, False:
        got, findings = await deliver(x, with_event=with_event)
        print(f"{'with' if with_event else 'without'} the event, Collect reads {got[0, 0]}")
        for finding in findings:
            print(finding)


if __name__ == "__main__":
    asyncio.run(main())
