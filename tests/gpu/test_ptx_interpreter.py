"""The PTX interpreter itself, on small kernels whose results follow from the ISA."""

import numpy as np
import pytest

from gpu.interpreter import Fault, Gpu, Hang, Host, HostError, Kernel, tensor_map

pytestmark = pytest.mark.cpu
on_seeds = pytest.mark.parametrize("seed", range(3))
MAX = 2**32 - 1
CLUSTER_SYNC = "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"
DAWDLE = "nanosleep.u32 1;" * 20  # each ends the warp's turn


def run(body, memory=(0,), *, maps=(), gpu=None, seed=0, **shape):
    """Returns each thread's %result, as [blocks, threads], and the words of `memory`.

    The body finds its thread in %thread, `memory` at %memory, the tensor maps at %map0 and on, and 2 KiB at `tile`.
    """
    parameters = "".join(f", .param .align 64 .b8 map{at}[128]" for at in range(len(maps)))
    addresses = "".join(f"mov.b64 %map{at}, map{at}; cvta.param.u64 %map{at}, %map{at};" for at in range(len(maps)))
    kernel = Kernel(f"""
        .entry test(.param .u64 results, .param .u64 memory{parameters}) {{
            .shared .align 1024 .b8 tile[2048];
            .shared .align 8 .u64 barrier;
            ld.param.u64 %memory, [memory]; mov.u32 %thread, %tid.x; mov.u32 %result, 0; {addresses}
            {body}
            mad.lo.u32 %index, %ctaid.y, %nctaid.x, %ctaid.x;
            mad.lo.u32 %index, %index, %ntid.x, %thread;
            ld.param.u64 %results, [results];
            mad.wide.u32 %results, %index, 4, %results;
            st.global.u32 [%results], %result;
        }}""")
    gpu = gpu or Gpu(seed)
    results = gpu.array(np.zeros((np.prod(shape.get("grid", 1)), shape.get("block", 1)), np.uint32))
    memory = memory if isinstance(memory, np.ndarray) else gpu.array(np.array(memory, np.uint32))
    gpu.launch(kernel, results, memory, *maps, **shape)
    return results, memory


@pytest.mark.parametrize("space", ["global", "shared", "generic"])
@pytest.mark.parametrize(
    ("operation", "old", "operands", "new"),
    [
        ("add.u32", MAX, "3", 2),
        ("add.f32", 0x3F800000, "0f40000000", 0x40400000),
        ("inc.u32", 4, "5", 5),
        ("inc.u32", 5, "5", 0),
        ("dec.u32", 0, "5", 5),
        ("exch.b32", 4, "9", 9),
        ("cas.b32", 4, "4, 9", 9),
        ("cas.b32", 4, "5, 9", 4),
        ("min.u32", 4, "-1", 4),
        ("min.s32", 4, "-1", MAX),
        ("max.u32", 4, "-1", MAX),
        ("max.s32", MAX, "4", 4),
        ("and.b32", 6, "3", 2),
        ("or.b32", 6, "3", 7),
        ("xor.b32", 6, "3", 5),
    ],
)
def test_an_atomic_returns_the_old_value_and_leaves_the_new(space, operation, old, operands, new):
    suffix, address = {"global": (".global", "%memory"), "shared": (".shared", "tile"), "generic": ("", "%any")}[space]
    body = f"""
        cvta.shared.u64 %any, tile;
        st{suffix}.u32 [{address}], {old};
        atom.acq_rel.gpu{suffix}.{operation} %result, [{address}], {operands};
        ld{suffix}.u32 %new, [{address}];
        st.global.u32 [%memory], %new;"""
    results, memory = run(body)
    assert (results.item(), memory.item()) == (old, new)


def test_every_thread_takes_a_ticket_of_its_own():
    body = "atom.global.add.u32 %result, [%memory], 1; red.relaxed.sys.global.add.u32 [%memory+4], %thread;"
    tickets, memory = run(body, [0, 0], grid=3, block=40)
    assert sorted(tickets.flat) == list(range(120))
    assert memory.tolist() == [120, 3 * sum(range(40))]


def test_the_hook_sees_each_global_write_as_it_happens():
    gpu, seen = Gpu(), []
    memory = gpu.array(np.zeros(2, np.uint32))
    gpu.on_write = lambda write: seen.append((write.address - memory.ctypes.data, *write[1:6], memory[0]))
    body = """
        st.shared.u32 [tile], 1;
        fence.acq_rel.gpu; red.global.add.u32 [%memory], 2;
        fence.acq_rel.sys; atom.release.sys.global.inc.u32 %old, [%memory], 9;
        st.global.u32 [%memory+4], 7; st.relaxed.sys.global.u32 [%memory], 8;
        membar.sys; st.volatile.u32 [%memory], 9; ret;"""
    run(body, memory, gpu=gpu)
    assert seen == [
        (0, 2, "red.add", "relaxed", "gpu", False, 2),
        (0, 3, "atom.inc", "release", "sys", True, 3),
        (4, 7, "st", "weak", None, True, 3),
        (0, 8, "st", "relaxed", "sys", False, 8),
        (0, 9, "st", "volatile", None, True, 9),
    ]


def store_then_count(wait):
    """Thread 0 stores four ones in bulk. Returns what a copy engine reads when the counter rises, and what is left."""
    gpu, copies = Gpu(), []
    out, counter = gpu.array(np.zeros(4, np.uint32)), gpu.array(np.zeros(1, np.uint32))

    def copy_engine(write):
        if (write.address, write.value) == (counter.ctypes.data, 1):
            copies.append((out.tolist(), write.fenced))

    gpu.on_write = copy_engine
    body = f"""
        setp.eq.u32 %first, %thread, 0;
        @%first st.shared.v4.u32 [tile], {{1, 1, 1, 1}};
        fence.proxy.async.shared::cta;
        @%first cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%map0, {{0}}], [tile];
        cp.async.bulk.commit_group;
        {wait}
        @%first st.shared.v4.u32 [tile], {{2, 2, 2, 2}};
        @%first red.release.sys.global.add.u32 [%memory], 1;
        cp.async.bulk.wait_group.read 0;"""
    run(body, counter, maps=[tensor_map(out, [4])], gpu=gpu, block=2)
    ((copied, fenced),) = copies
    return copied[0], fenced, out[0]


@pytest.mark.parametrize(
    ("wait", "copied", "fenced", "left"),
    [
        ("cp.async.bulk.wait_group 0; fence.sc.sys;", 1, True, 1),
        ("cp.async.bulk.wait_group.read 0; fence.sc.sys;", 0, True, 1),
        ("cp.async.bulk.wait_group.read 0; cp.async.bulk.wait_group 0;", 1, False, 1),
        ("fence.sc.sys; cp.async.bulk.wait_group 0;", 1, False, 1),
        ("cp.async.bulk.wait_group 1;", 0, False, 2),
        ("cp.async.bulk.commit_group; cp.async.bulk.wait_group 1;", 1, False, 1),
        ("@!%first cp.async.bulk.wait_group 0;", 0, False, 2),
    ],
    ids=["right", "only read", "both waits", "fence first", "one left", "an older group", "another thread waits"],
)
def test_a_counter_raised_before_a_full_wait_shows_unwritten_memory(wait, copied, fenced, left):
    assert store_then_count(wait) == (copied, fenced, left)


def load_and_store(gpu, source, target, box, corner, swizzle_bytes=0, wait="cp.async.bulk.wait_group.read 0;"):
    body = f"""
        mbarrier.init.shared.b64 [barrier], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [barrier], {np.prod(box) * source.itemsize};
        cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes
            [tile], [%map0, {{{corner}}}], [barrier];
        again: mbarrier.try_wait.parity.shared.b64 %done, [barrier], 0; @!%done bra again;
        cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%map1, {{0, 0, 1}}], [tile];
        cp.async.bulk.commit_group; {wait}"""
    run(body, maps=[tensor_map(array, box, swizzle_bytes) for array in (source, target)], gpu=gpu)


@pytest.mark.parametrize(("dtype", "swizzle_bytes"), [(np.uint16, 0), (np.uint32, 64)])
def test_a_3d_box_is_filled_with_zeros_and_clipped_within_each_batch(dtype, swizzle_bytes):
    gpu = Gpu()
    source = gpu.array(np.arange(1, 481, dtype=dtype).reshape(4, 5, 24))
    target, expected = gpu.array(np.full((4, 3, 16), 999, dtype)), np.full((4, 3, 16), 999)
    load_and_store(gpu, source, target, [2, 4, 16], "16, 3, 1", swizzle_bytes)
    expected[1:3] = 0
    expected[1:3, :2, :8] = source[1:3, 3:, 16:]
    np.testing.assert_array_equal(target, expected)


def test_a_block_must_outlive_its_bulk_stores_reads():
    gpu = Gpu()
    array = gpu.array(np.zeros((2, 1, 8), np.uint16))
    with pytest.raises(Fault, match="exited before a bulk store"):
        load_and_store(gpu, array, array, [1, 1, 8], "0, 0, 0", wait="")


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_stmatrix_puts_each_lanes_pair_in_its_place(transposed):
    body = f"""
        mad.lo.u32 %a, %thread, 0x20002, 0x10000; add.u32 %b, %a, 0x400040;
        mad.lo.u32 %row, %thread, 16, tile;
        stmatrix.sync.aligned.m8n8.x2{transposed}.shared.b16 [%row], {{%a, %b}};
        mad.lo.u32 %from, %thread, 8, tile; mad.wide.u32 %to, %thread, 8, %memory;
        ld.shared.u64 %four, [%from]; st.global.u64 [%to], %four;"""
    matrices = np.arange(128).reshape(2, 8, 8)
    stored = run(body, [0] * 64, block=32)[1].view(np.uint16).reshape(2, 8, 8)
    np.testing.assert_array_equal(stored, matrices.swapaxes(1, 2) if transposed else matrices)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("popc.b32 %result, %thread;", int.bit_count),
        ("popc.b64 %result, -1;", lambda lane: 64),
        ("clz.b32 %result, %thread;", lambda lane: 32 - lane.bit_length()),
        ("clz.b64 %result, 1;", lambda lane: 63),
        ("vote.sync.ballot.b32 %result, !%low, -1;", lambda lane: MAX - 7),
        ("vote.sync.any.pred %result, %low, -1;", lambda lane: 1),
        ("vote.sync.all.pred %result, %low, -1;", lambda lane: 0),
        ("vote.sync.uni.pred %result, %low, -1;", lambda lane: 0),
        ("@!%low bra skip; vote.sync.all.pred %result, %low, 7; skip:", lambda lane: lane < 3),
        ("shfl.sync.idx.b32 %result, %thread, 2, 0x181f, -1;", lambda lane: lane // 8 * 8 + 2),
        ("shfl.sync.up.b32 %result, %thread, 2, 0, -1;", lambda lane: lane - 2 * (lane >= 2)),
        ("shfl.sync.down.b32 %result, %thread, 2, 31, -1;", lambda lane: lane + 2 * (lane < 30)),
        ("shl.b32 %result, 1, 70;", lambda lane: 0),
        ("shr.s32 %result, -8, 70;", lambda lane: MAX),
        ("div.s32 %result, -7, 2;", lambda lane: MAX - 2),
        ("mul.hi.s32 %result, %thread, -1;", lambda lane: MAX * (lane > 0)),
        ("cvt.rzi.s32.f32 %result, 0fC0200000;", lambda lane: MAX - 1),
        (".local .u32 own; st.local.u32 [own], %thread; ld.local.u32 %result, [own];", lambda lane: lane),
    ],
)
def test_what_each_lane_computes(body, expected):
    results, _ = run(f"setp.lt.u32 %low, %thread, 3; {body}", block=32)
    assert results[0].tolist() == list(map(expected, range(32)))


@pytest.mark.parametrize(
    ("operation", "operands", "expected"),
    [
        ("ex2.approx.f32", [-130], 2.0**-130),
        ("ex2.approx.ftz.f32", [-130], 0),
        ("ex2.approx.ftz.f32", [3], 8),
        ("ex2.approx.ftz.f32", [-np.inf], 0),
        ("ex2.approx.ftz.f32", [np.nan], np.nan),
        ("copysign.f32", [-1, 2], -2),
        ("copysign.f64", [1, -2], 2),
        ("cvt.rni.f32.f32", [2.5], 2),
        ("cvt.rni.f32.f32", [-3.5], -4),
        ("cvt.sat.f32.f32", [1.5], 1),
        ("cvt.sat.f32.f32", [0.25], 0.25),
        ("cvt.sat.f32.f32", [np.nan], 0),
        ("fma.rn.f32", [0.75, 1, 2**23], 2**23 + 1),
        ("fma.rm.f32", [0.75, 1, 2**23], 2**23),
        ("fma.rm.f32", [-0.25, 1, -(2**23)], -(2**23) - 1),
        ("fma.rn.f64", [1 + 2**-30, 1 - 2**-30, -1], -(2.0**-60)),
    ],
)
def test_what_a_floating_point_instruction_computes(operation, operands, expected):
    gpu, kind = Gpu(), operation[-3:]
    values = gpu.array(np.array(operands, f"float{kind[1:]}"))
    names = [f"%value{at}" for at in range(len(values))]
    loads = "".join(f"ld.global.{kind} {name}, [%memory+{at * values.itemsize}];" for at, name in enumerate(names))
    run(f"{loads} {operation} %out, {', '.join(names)}; st.global.{kind} [%memory], %out;", values, gpu=gpu)
    np.testing.assert_equal(values[0], expected)


@on_seeds
def test_bar_arrive_releases_the_waiters_and_does_not_wait(seed):
    body = f"""
        setp.lt.u32 %producer, %thread, 32; @%producer bra produce;
        bar.sync 1, 64; ld.shared.u32 %result, [tile]; bra end;
        produce: {DAWDLE} st.shared.u32 [tile], 7; bar.arrive 1, 64; bar.arrive 2, 64;
        end:"""
    assert run(body, block=64, seed=seed)[0][0].tolist() == [0] * 32 + [7] * 32


@pytest.mark.parametrize(
    "question", ["test_wait.parity.shared.b64 %result, [barrier], 0", "test_wait.shared.b64 %result, [barrier], %state"]
)
@pytest.mark.parametrize(("arrivals", "done"), [(2, 0), (3, 1)])
def test_test_wait_says_whether_the_phase_is_over(question, arrivals, done):
    body = f"mbarrier.init.shared.b64 [barrier], 3; mbarrier.arrive.shared.b64 %state, [barrier], {arrivals};"
    assert run(f"{body} mbarrier.{question};")[0].item() == done


@pytest.mark.parametrize(
    ("register", "expected"),
    [
        ("clusterid.x", lambda x, y: x // 4),
        ("clusterid.y", lambda x, y: y // 2),
        ("nclusterid.x", lambda x, y: 3),
        ("nclusterid.y", lambda x, y: 2),
        ("cluster_ctaid.x", lambda x, y: x % 4),
        ("cluster_ctaid.y", lambda x, y: y % 2),
        ("cluster_nctaid.x", lambda x, y: 4),
        ("cluster_ctarank", lambda x, y: x % 4 + y % 2 * 4),
        ("cluster_nctarank", lambda x, y: 8),
    ],
)
def test_a_block_knows_its_place_in_its_cluster(register, expected):
    results, _ = run(f"mov.u32 %result, %{register};", grid=(12, 4), cluster=(4, 2))
    assert results[:, 0].tolist() == [expected(x, y) for y in range(4) for x in range(12)]


@on_seeds
@pytest.mark.parametrize(
    ("mapping", "space"),
    [
        ("mapa.shared::cluster.u32 %remote, tile, %thread;", ".shared::cluster"),
        ("cvta.shared.u64 %own, tile; mapa.u64 %remote, %own, %thread;", ""),
    ],
    ids=["shared", "generic"],
)
def test_eight_blocks_write_and_read_each_others_memory(mapping, space, seed):
    body = f"""
        {mapping} mad.wide.u32 %slot, %cluster_ctarank, 4, %remote; mad.lo.u32 %value, %ctaid.x, 10, %thread;
        {CLUSTER_SYNC} st{space}.u32 [%slot], %value;
        {CLUSTER_SYNC} ld{space}.u32 %result, [%remote+12]; {CLUSTER_SYNC}"""
    results, _ = run(body, grid=16, block=8, cluster=8, seed=seed)
    assert results.tolist() == [[(block // 8 * 8 + 3) * 10 + thread for thread in range(8)] for block in range(16)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.shared::cluster.u32 %result, [%remote];", "after it had exited"),
        ("st.shared::cluster.u32 [%remote], 1;", "after it had exited"),
        ("mbarrier.arrive.shared::cluster.b64 _, [%remote];", "after it had exited"),
        ("ld.shared.u32 %result, [%remote];", "shared access out of bounds"),
        ("mapa.shared::cluster.u32 %remote, tile, 2; st.shared::cluster.u32 [%remote], 1;", "no block 2"),
        ("st.shared.u32 [tile+4096], 1;", "shared access out of bounds"),
        ("red.global.add.u32 [%memory+4], 1;", "global access out of bounds"),
        ("ld.shared.u32 %result, [tile+2];", "misaligned"),
        ("mbarrier.arrive.shared.b64 _, [barrier];", "before its init"),
        ("mbarrier.init.shared.b64 [barrier], 1; mbarrier.arrive.shared.b64 _, [barrier], 2;", "too many arrivals"),
        ("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%map0, {0}], [tile];", "never encoded"),
    ],
)
def test_a_broken_rule_is_a_fault(body, message):
    start = f"setp.eq.u32 %leaves, %ctaid.x, 1; @%leaves ret; mapa.shared::cluster.u32 %remote, tile, 1; {DAWDLE}"
    with pytest.raises(Fault, match=message):
        run(start + body, maps=[bytes(128)], grid=2, cluster=2)


@pytest.mark.parametrize(("blocks", "cluster"), [(9, 9), (3, 2)])
def test_a_cluster_that_cannot_be_is_refused(blocks, cluster):
    with pytest.raises(Fault, match="launch refused"):
        run("", grid=blocks, cluster=cluster)


def test_a_barrier_that_never_fills_is_a_hang():
    with pytest.raises(Hang, match="sync 1, 64"):
        run("bar.sync 1, 64;", block=32)


@pytest.mark.parametrize(("left", "expected"), [(0, [5, 6]), (1, [5, MAX]), (2, [MAX, MAX])])
def test_an_asynchronous_copy_lands_only_when_its_group_is_waited_for(left, expected):
    body = f"""
        st.shared.u64 [tile], 0;
        cp.async.ca.shared.global [tile], [%memory], 4; cp.async.commit_group;
        cp.async.ca.shared.global [tile+4], [%memory+4], 4; cp.async.commit_group;
        cp.async.wait_group {left};
        ld.shared.u64 %both, [tile]; st.global.u64 [%memory], %both;"""
    assert run(body, [5, 6])[1].tolist() == expected


def swap_ranks(opening=CLUSTER_SYNC, closing=CLUSTER_SYNC):
    body = f"""
        mbarrier.init.shared.b64 [barrier], 1; {opening}
        xor.b32 %other, %cluster_ctarank, 1;
        mapa.shared::cluster.u32 %to, tile, %other; mapa.shared::cluster.u32 %full, barrier, %other;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%to], %cluster_ctarank, [%full];
        mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 4;
        again: mbarrier.try_wait.parity.shared.b64 %landed, [barrier], 0; @!%landed bra again;
        ld.shared.u32 %result, [tile]; {closing}"""
    gpu = Gpu()
    gpu.slow_rank = 1
    return run(body, gpu=gpu, grid=2, cluster=2)[0].ravel().tolist()


def test_an_asynchronous_store_needs_a_barrier_after_the_init_and_a_living_sender():
    assert swap_ranks() == [1, 0]
    with pytest.raises(Fault, match="no cluster barrier since its init"):
        swap_ranks(opening=DAWDLE)
    with pytest.raises(Fault, match="in flight"):
        swap_ranks(closing="")


@pytest.mark.parametrize("statement", ["sin.approx.f32 %a, %a", "add.sat.s32 %a, %a, 1", "add.f16x2 %a, %a, %a"])
def test_an_unknown_instruction_is_not_guessed_at(statement):
    with pytest.raises(NotImplementedError, match=statement):
        run(f"{statement};")


@pytest.mark.parametrize("cluster", [0, 3])
def test_the_runtime_passes_on_several_parameters_and_the_cluster(cluster):
    host, gpu = Host("runtime_calls.cpp"), Gpu()
    host.modules.append("""
        .entry test(.param .u8 tens, .param .u64 .ptr .align 1 out, .param .u32 hundreds) {
            ld.param.u8 %a, [tens]; ld.param.u32 %b, [hundreds]; ld.param.u64 %out, [out];
            add.u32 %a, %a, %b; add.u32 %a, %a, %clusterid.x;
            mad.wide.u32 %out, %ctaid.x, 4, %out; st.global.u32 [%out], %a;
        }""")
    out = gpu.array(np.zeros(6, np.uint32))
    host.call(gpu, "launch", out, cluster, 0)
    assert out.tolist() == [320 + block // (cluster or 1) for block in range(6)]
    with pytest.raises(HostError, match="invalid argument"):  # over 48 KiB of shared memory needs an opt-in
        host.call(gpu, "launch", out, cluster, 49 * 1024)


def encoded(host, array, box):
    gpu = Gpu()
    out = gpu.array(np.zeros(128, np.uint8))
    host.call(gpu, "encode", out, array, list(array.shape[::-1]), list(array.strides[1::-1]), box[::-1])
    return out.tobytes()


def test_the_runtime_encodes_a_tensor_map_unless_told_to_fail():
    host, array = Host("runtime_calls.cpp"), Gpu().array(np.zeros((2, 3, 72), np.uint16))
    assert encoded(host, array, [1, 8, 64]) == tensor_map(array, [1, 8, 64], 128)
    for switch, message in (("refuse_tensor_maps", "refused"), ("hide_driver", "no driver")):
        setattr(host, switch, True)
        with pytest.raises(HostError, match=message):
            encoded(host, array, [1, 8, 64])


@pytest.mark.parametrize(
    ("width", "start", "box"),
    [(72, 1, [1, 8, 64]), (68, 0, [1, 8, 64]), (72, 0, [1, 257, 64]), (72, 0, [1, 8, 72]), (72, 0, [1, 8, 4])],
    ids=["base", "stride", "a tall box", "wider than the swizzle", "a narrow box"],
)
def test_the_runtime_refuses_a_tensor_map_as_the_driver_would(width, start, box):
    array = Gpu().array(np.zeros((2, 3, width), np.uint16))[..., start:]
    with pytest.raises(HostError, match="refused"):
        encoded(Host("runtime_calls.cpp"), array, box)
