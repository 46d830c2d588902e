"""Browsers refuse much that wgpu lets pass, so every kind of construct goes through Dawn. Awkward ones also run."""

import re
from random import Random

import numpy as np
import pytest
from support import dawn
from support.devices import DEVICES
from support.random_programs import batch, values
from support.random_programs.expressions import applied

import cubec
from cubec.compiler import ops, types
from cubec.compiler.emit import wgsl_helpers, wgsl_names

# Browsers have no 64-bit types.
SCALARS = [each for each in types.SCALARS.values() if each.bits < 64]
UNITS = 16


def emitted(source, *arguments, debug=False, **named):
    return cubec.compile(source).main.using(debug=debug).emit("wgsl", *arguments, **named)


def assert_accepted(sources):
    objections = dict(zip(sources, dawn.check(list(sources.values())), strict=True))
    assert not any(objections.values()), "\n".join(f"{name}: {text}" for name, text in objections.items() if text)


def every_operation(scalar, lanes, attribute=""):
    element = f"Line<{scalar}, {lanes}>" if lanes > 1 else scalar
    results = [f"(a as {each}) as f32" for each in SCALARS if each is not types.BOOL]
    statements = []
    for row in (ops.OPERATORS | ops.FUNCTIONS).values():
        is_refused = not ops.accepts(row.domain, scalar) or (row.name == "neg" and scalar.kind == "unsigned")
        if is_refused or (lanes > 1 and row.effect != "pure"):
            continue
        value = applied(row, list("abc"[: row.operands]) + ["UNIT_POS ^ 1"] * row.lane_operand)
        if row.result == "same":
            statements.append(f"out[{len(statements)}] = {value};")
        else:
            results.append(f"{value}{'.sum()' * (row.result == 'ballot')} as f32")
    for at, result in enumerate(results):
        is_line = lanes > 1 and not result.startswith("dot")
        statements.append(f"others[{at}] = ({result}){'.max()' * is_line};")
    source = f"""
        #[launch(cubes = 2, cube_dim = 43)] {attribute}
        kernel fn main(x: &Array<{element}>, out: &mut Array<{element}>, others: &mut Array<f32>) {{
            let (a, b, c) = (x[UNIT_POS], x[UNIT_POS + 1], x[UNIT_POS + 2]);
            {" ".join(statements)}
            sync_plane();
        }}
    """
    x = np.zeros(64, values.dtype_of(scalar))
    return emitted(source, x, x.copy(), np.zeros(64, "f4"))


def test_every_operation_and_cast():
    sources = {str(scalar): every_operation(scalar, 1) for scalar in SCALARS}
    for scalar, lanes in (types.F32, 2), (types.F32, 8), (types.BF16, 2), (types.F16, 2), (types.BOOL, 4):
        sources[f"{lanes} of {scalar}"] = every_operation(scalar, lanes)
    assert_accepted(sources | {"fast": every_operation(types.F32, 4, "#[fast_math]")})


def test_every_helper_function():
    names = [name for each in wgsl_helpers.TEMPLATES for name in wgsl_helpers.definitions_in(each)]
    definitions = wgsl_helpers.definitions(name for name in names if not name.endswith("64"))
    assert_accepted({"all": "\n".join(["enable subgroups;", *definitions, "@compute @workgroup_size(1) fn main() {}"])})
    # A name that neither ends in a type nor is in capitals could be a user's, unless it is reserved.
    assert all(re.search(r"_([iuf]\d+|bf16|e\dm\d)$", n) or n.isupper() or wgsl_names.is_reserved(n) for n in names)


def test_every_atomic():
    sources = {}
    for scalar in types.U32, types.I32, types.F32:
        calls = [
            f"{memory}[UNIT_POS + 1].{name}({', '.join(['out[0]'] * count)})"
            for name, (count, domain) in ops.ATOMICS.items()
            for memory in ("cells", "own")
            if ops.accepts(domain, scalar)
        ]
        source = f"""
            #[launch(cubes = 1, cube_dim = 8)]
            kernel fn main(cells: &mut Array<Atomic<{scalar}>>, out: &mut Array<{scalar}>) {{
                shared own: [Atomic<{scalar}>; 8];
                {" ".join(f"{call};" if ".store" in call else f"{call}; out[1] += {call};" for call in calls)}
                sync_cube();
            }}
        """
        sources[scalar] = emitted(source, *np.zeros((2, 8), values.dtype_of(scalar)))
    assert_accepted(sources)


def test_random_programs():
    batches = {seed: batch.generate(Random(seed), 2, wide=set()) for seed in range(8)}
    assert_accepted({seed: emitted(each.source, **each.arguments) for seed, each in batches.items()})


def kernel(body, items=""):
    return f"""
        {items}
        #[launch(cubes = 1, cube_dim = {UNITS})]
        kernel fn main(n: i32, x: &Array<i32>, out: &mut Array<i32>) {{
            shared s: [i32; {UNITS}];
            let me = UNIT_POS as i32;
            s[me] = me;
            sync_cube();
            let result = {{ {body} }};
            out[me] = result;
        }}
    """


def arguments():
    return 3, np.arange(UNITS, dtype="i4"), np.zeros(UNITS, "i4")


ROTATE = "fn rotate(s: &mut [i32], me: i32) { let next = s[(me + 1) % 16]; sync_cube(); s[me] = next; sync_cube(); }"
FIND = "fn find(x: &Array<i32>, wanted: i32) -> i32 { for i in 0..16 { if x[i] == wanted { return i; } } -1 }"
RESERVED = """
    alias array atomic bitcast bool_ case diagnostic discard enable f32_ function layout max module override params
    ptr read select storage subgroupAdd switch target texture_2d uniform var vec4 vec4f workgroup workgroupBarrier
    Parameters SIGN_BIT exp_f32 main_kernel fma_is_fused unit cube lane __x _1 größe
    """.split()
# By name: a block, what it gives unit `me` when `n` is 3 and `x` counts from 0, and any items that it needs.
AWKWARD = {
    "a barrier in a loop with exits": (
        "for i in 0..9 { if i == 1 { continue; } if i > n { break; } rotate(&mut s, me); } s[me]",
        lambda me: (me + 3) % 16,
        ROTATE,
    ),
    "a barrier after a round that some units skip": (
        "let mut sum = 0; for i in 0..n { sync_cube(); if me < i { continue; } sum += 1; } sync_cube(); sum",
        lambda me: min(me + 1, 3),
    ),
    "a barrier after a loop that units leave apart": (
        "let mut i = 0; loop { if i >= x[me] { break; } i += 1; } rotate(&mut s, me); i + s[0]",
        lambda me: me + 1,
        ROTATE,
    ),
    "a barrier after an early return from a function": (
        "let mut sum = 0; for i in 0..n { sum += find(x, me + 7 * i); sync_cube(); } sum",
        lambda me: sum(each if each < 16 else -1 for each in (me, me + 7, me + 14)),
        FIND,
    ),
    "a barrier guarded by memory": (
        """while cube_uniform(s[0]) < 4 { rotate(&mut s, me); }
        if cube_uniform(x[me]) == 1 { return; } sync_cube(); s[me]""",
        lambda me: (me + 4) % 16,
        ROTATE,
    ),
    "a barrier guarded by a local array": (
        "let mut a = [0, 1, 2, 3]; a[n] = 1; if a[n - 2] == 1 { rotate(&mut s, me); } s[me]",
        lambda me: (me + 1) % 16,
        ROTATE,
    ),
    "a barrier guarded by math": (
        "if exp(n as f32) / 3.0 > 1.0 && [1, 5, 2, 4][n] % n == 1 { rotate(&mut s, me); } s[me]",
        lambda me: (me + 1) % 16,
        ROTATE,
    ),
    "a barrier guarded by a variable that once varied": (
        "let mut v = me; out[v] = 1; if me > 2 { v += 1; out[me] = v; } v = n; if v > 2 { sync_cube(); } v",
        lambda me: 3,
    ),
    "a barrier guarded by the plane's width": (
        "for i in 0..div_ceil(CUBE_DIM, PLANE_DIM) { sync_cube(); } me",
        lambda me: me,
    ),
    "a plane operation in a branch": (
        "if x[0] == 0 { sync_plane(); plane_sum(0) + plane_max(n) + plane_broadcast(7, 0) } else { 0 }",
        lambda me: 10,
    ),
    "an endless loop": ("if n == 0 { loop { out[0] += 1; } } me", lambda me: me),
    "a loop that only a return leaves": ("if n == 0 { loop { if x[0] == 0 { return; } } } me", lambda me: me),
    "division by zero": (
        "let zero = 0; me / zero + me % zero + (me as u32 / zero as u32) as i32 + (me as f32 / 0.0 > 1e30) as i32",
        lambda me: 2 * me + (me > 0),
    ),
    "overflow": (
        "let low = i32::MIN; (low / -1 + me * low + (me << 33) + (me >> -1)) ^ (u32::MAX + me as u32) as i32",
        lambda me: int(np.uint32((2**31 * (1 + me) + 2 * me) % 2**32 ^ (me - 1) % 2**32).view("i4")),
    ),
    "floats at the ends of the range": (
        """let big = Line::<f32, 4>::splat(f32::MAX); let table = [f32::NAN, -f32::INFINITY, 1e-45, f32::MAX, -0.0];
        is_inf(big * big).all() as i32 + is_nan(table[me]) as i32 + (max(me as f32, f32::MIN) * 1e38 * 0.0) as i32""",
        lambda me: 1 + (me == 0),
    ),
    "constant indices out of range": (
        """let mut a = [1, 2, 3]; a[me % 3] = 5; a[7] = 1; s[99] = 1;
        if n == 0 { s.write_unchecked(99, s.read_unchecked(-1) + x.read_unchecked(-1)); }
        a[me % 3] + a[3] + s[16] + s[-1] + x[-1]""",
        lambda me: 5,
    ),
    "reads far out of range": (
        "let far = me * 134217728 + 16; let mut a = [1; 40]; a[me] = 2; x[far] + s[far] + a[far * 4] + [4, 5][far] + 1",
        lambda me: 1,
    ),
    "operators that need parentheses": (
        """let (a, b) = (me < n, me > 9);
        (a && b || !a && !b) as i32 + (me + 1 << 2) + (me & 3 | n ^ 1) + select(a, - -me, me - -n) + (a == b) as i32""",
        lambda me: 2 * (3 <= me <= 9) + (me + 1) * 4 + (me & 3 | 2) + (me if me < 3 else me + 3),
    ),
    "reserved names": (
        "".join(f"let {name} = x[{at % 16}] + me; " for at, name in enumerate(RESERVED))
        + f"(exp(max_(me) as f32 * 0.0) as i32) + {' + '.join(f'{name} * {name}' for name in RESERVED)}",
        lambda me: 1 + sum((at % 16 + me) ** 2 for at in range(len(RESERVED))),
        "fn max_(a: i32) -> i32 { max(a, 1) }",
    ),
    "print and assert": (
        'if n == 0 { print("*/ {} {} {}", me, 1.5 as f16, n > 1); } assert(me < 16, "\\n"); sync_cube(); me',
        lambda me: me,
    ),
}


@pytest.mark.parametrize("debug", [False, True])
def test_browsers_accept_awkward_kernels(debug):
    sources = {name: kernel(body, *items) for name, (body, _, *items) in AWKWARD.items()}
    assert_accepted({name: emitted(source, *arguments(), debug=debug) for name, source in sources.items()})


@pytest.mark.parametrize("device", [name for name in DEVICES if name.startswith("wgpu")], indirect=True)
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_kernels_are_right(name, device):
    body, expected, *items = AWKWARD[name]
    *given, out = arguments()
    cubec.compile(kernel(body, *items), device=device).main(*given, out)
    assert out.tolist() == [expected(me) for me in range(UNITS)]


def test_unusual_signatures():
    x = np.zeros(8, "f4")
    numbers = " ".join(f"out[{at}] = a{at} as f32;" for at in range(len(SCALARS)))
    parameters = ", ".join(f"a{at}: {each}" for at, each in enumerate(SCALARS))
    scalars = [values.dtype_of(each).type(1) for each in SCALARS]
    head = "#[launch(units = 1)] kernel fn main"
    assert_accepted(
        {
            "empty": emitted(f"{head}() {{}}"),
            "unused": emitted(f"{head}(a: f32, x: &Array<f32>, y: &mut Array<f32>) {{}}", 1.0, x, x.copy()),
            "scalars": emitted(f"{head}(out: &mut Array<f32>, {parameters}) {{ {numbers} }}", x, *scalars),
            "names": emitted(f"{head}(var: &mut Array<f32>, params: f32) {{ var[0] = params; }}", x, 1.0),
            "folded": emitted(
                "#[launch(cubes = (100000, 2), cube_dim = (4, 4))] kernel fn main(x: &mut Array<f32>) {"
                "x[CUBE_POS] = CUBE_COUNT as f32; sync_cube(); x[ABSOLUTE_POS] += 1.0; }",
                x,
            ),
        }
    )


@pytest.mark.parametrize("kind", ["i64", "f64"])
def test_source_for_browsers_has_no_wide_types(kind):
    with pytest.raises(cubec.UnsupportedError, match=kind):
        emitted(kernel(f"(me as {kind} * x[0] as {kind}) as i32"), *arguments())


def test_dawn_refuses_what_wgpu_lets_pass():
    head = "@compute @workgroup_size(8) fn main(@builtin(local_invocation_index) unit: u32)"
    bodies = "if unit == 0u { workgroupBarrier(); }", "_ = unit > 1u && unit < 4u || unit == 7u;", "_ = unit;"
    assert [bool(each) for each in dawn.check([f"{head} {{ {body} }}" for body in bodies])] == [True, True, False]


def test_fast_math_leaves_comparisons_native_unless_they_look_for_a_special_value():
    source = """
        #[fast_math] #[launch(units = 1)]
        kernel fn main(a: f32, b: f32, out: &mut Array<u32>) {
            out[0] = (a < b) as u32 + (a >= 0.5) as u32;
            out[1] = (a != a) as u32 + (b > f32::NEG_INFINITY) as u32;
        }
    """
    body = emitted(source, 1.0, 2.0, np.zeros(2, "u4")).partition("@compute")[2]
    assert re.findall(r"params\.a [<>=]+|\b[a-z]{2}_f32", body) == ["params.a <", "params.a >=", "ne_f32", "gt_f32"]
