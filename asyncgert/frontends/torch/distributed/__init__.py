"""The `"nccl"` and `"hccl"` backends, inside one rank.

The program gets torch's own ProcessGroup. Every call on it, from Python or from C++, becomes an operator such
as `c10d::allreduce_`, which the operator mode hands to us:

    install.py     makes torch create our backend, and passes its operators on
    exchanges.py   reads an operator's arguments: which tensors go to which rank, and come from which
    backend.py     the rules of streams and memory, and the Work that the program gets back
    world.py       launches it, tells the job's judge, and sends and receives the values

`futures.py` gives torch's futures their rules for streams, and `ddp.py` follows DDP's reducer.
`batch_norm.py` has the kernels that `SyncBatchNorm` lacks on the CPU.
"""
