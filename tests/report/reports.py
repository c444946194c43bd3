"""Reports to draw, made of records."""

from dataclasses import replace

from dpaudit.report.records import Call, Finding, Layer, Location, NotChecked, Results, TensorRecord


def chunk_shapes(shape, replicas, dim=0):
    step = -(-shape[dim] // replicas)
    sizes = [min(step, shape[dim] - start) for start in range(0, shape[dim], step)]
    return tuple((*shape[:dim], size, *shape[dim:][1:]) for size in sizes)


def tensor(path, shape, replicas, batch_dim=0, dim=0):
    single = shape if path.startswith("output") else None
    return TensorRecord(path, shape, "float32", chunk_shapes(shape, replicas, dim), batch_dim, "measured", single)


def of_call(*records, findings=(), **details):
    inputs = tuple(record for record in records if not record.path.startswith("output"))
    outputs = tuple(record for record in records if record.path.startswith("output"))
    details.setdefault("replicas", max(len(record.chunks) for record in records))
    return Results(tuple(findings), (Call("Net", inputs, outputs, **details),))


def sound(replicas, batch, tensors=1):
    inputs = [tensor(f"kwargs['batch']['feature_{i}']", (batch, 3 + i, 224, 224), replicas) for i in range(tensors)]
    outputs = [tensor(f"output['hidden_states'][{i}]", (batch, 128, 768), replicas) for i in range(tensors)]
    return of_call(*inputs, *outputs, replicas=replicas)


def ranks(world, findings=()):
    calls = [
        Call(
            "Net",
            (TensorRecord("args[0]", (4, 6 + rank % 3), "float32"),),
            (TensorRecord("output", (4, 3), "float32"),),
            count=5 if rank == world // 2 else 8,
            rank=rank,
            runner="ddp",
            replicas=world,
            training=True,
        )
        for rank in range(world)
    ]
    return Results(tuple(findings), tuple(calls))


def named(name):
    """A report in which every string that can come from a user is ``name``."""
    found = Finding(name, "error", name, name, name, Location(name, 1, name, name), (name,), name, name, (0,))
    record = TensorRecord(name, (4, 2), name, ((2, 2), (2, 2)), 0, "measured", (4, 2))
    call = Call(name, (record,) * 7, (record,) * 7, replicas=2)
    calls = (call, replace(call, runner="ddp", rank=0), replace(call, runner="devices", model="other"), *[call] * 9)
    return Results((found,), calls, (NotChecked(name, name),), (Layer(name, name, 1, (2,), None, 3),))


LSTM = of_call(
    tensor("args[0]", (6, 10, 2), 3, batch_dim=1),
    TensorRecord("output", (30, 10), "float32", ((10, 10),) * 3, 0, "measured", (10, 10)),
    findings=[Finding("non-batch-split", "error", "args[0] is split along axis 0", "args[0]", model="Net")],
)
ODD = of_call(
    TensorRecord("args[0]", (), "float32", (), None, "absent"),
    TensorRecord("args[1]", (0, 3), "float32", ((0, 3),) * 2, 0, "guessed"),
    TensorRecord("args[2]", (5,), "int64", ((2,), (2,)), -1, "declared"),
    TensorRecord("args[3].mask", (4, 4), "bool", ((4, 4), (4, 4))),
    TensorRecord("kwargs['bias']", (1, 5), "float32", ((1, 5), None), None, "absent"),
    TensorRecord("output[0]", (2,), "float32", ((), ()), None, "absent", ()),
    TensorRecord("output[1]", None, "float32", ((2, 3, 5), (2, 9, 5)), 0, "measured", (4, 9, 5)),
    TensorRecord("output[2]", (6,), "float32", ((3,), (3,)), 0, "measured", (2, 3)),
    TensorRecord("output[3]", (4, 3), "float32", ((2, 3), (2, 3))),
    replicas=3,
)
UNEVEN = Finding("uneven-steps", "error", "one rank runs out of data", ranks=(4,))
GALLERY = {
    "lstm": LSTM,
    "odd": ODD,
    "8 replicas, 50 tensors": sound(8, 60, 25),
    "256 replicas": sound(256, 1021),
    "ranks": ranks(8, [UNEVEN]),
    "devices": Results(calls=(replace(ranks(1).calls[0], runner="devices", rank=None),)),
    "long names": named("encoder_layer_" * 20),
    "empty": Results(),
}
