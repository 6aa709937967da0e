"""Turns the inline PTX of preprocessed CUDA C into calls of ptx.h and machine.h."""

import itertools
import re

STRING = r'"(?:[^"\\]|\\.)*"'
STATEMENT = re.compile(rf"{STRING}|\b(?:asm|__asm__)\s*(?:volatile\s*|__volatile__\s*)?(\()")
TOKEN = re.compile(rf"{STRING}|'(?:[^'\\]|\\.)'|[^\s\w]")
CONSTRAINTS = {"r": "unsigned", "l": "unsigned long long", "f": "float", "h": "unsigned short"}
CONSTRAINTS |= {"n": "int", "d": "double"}
TYPES = {"pred": "bool", "f32": "float", "f64": "double", "f16": "half", "bf16": "nv_bfloat16"}
for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long")):
    TYPES |= {f"s{bits}": f"signed {name}"} | {f"{k}{bits}": f"unsigned {name}" for k in "bu"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SPECIAL_REGISTERS = {
    "laneid": (0, "emulator::lane_number()"),
    "cluster_ctarank": (90, "emulator::cluster_rank"),
    "cluster_nctarank": (90, "unsigned(emulator::cluster_size.count())"),
    "cluster_ctaid": (90, "ptx::place_in_cluster()"),
    "cluster_nctaid": (90, "emulator::cluster_size"),
    "clusterid": (90, "ptx::place_of_cluster()"),
}
HOPPER_ONLY = "90a"


class UnavailableError(Exception):
    """The architecture lacks an instruction, or the emulator does."""


def split(text, separator, start=0):
    """Return the parts between separators outside any bracket, and where the first unmatched
    bracket or the text ends."""
    parts, depth, end = [], 0, len(text)
    for token in TOKEN.finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0:
            end = token.start()
            break
        if depth == 0 and token[0] == separator:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:end].strip()], end


def items(text):
    return [each for each in split(text, ",")[0] if each]


def reach(space):
    return "emulator::kCluster" if space == "::cluster" else "emulator::kBlock"


def bare(vector):
    return vector.strip("{}")


def arrive(expects, space, state, address, count="1"):
    if state != "_":
        raise UnavailableError("an mbarrier's state is not emulated: discard it with _")
    expect = f"emulator::expect_bytes({address}, {count}, {reach(space)}), " if expects else ""
    return f"{expect}emulator::arrive({address}, {1 if expects else count}, {reach(space)})"


def tensor_copy(rank, mode, target, source, mbarrier, offsets="{}"):
    tensor_map, start = items(source)
    at = f"{{{rank}, {int(mode == '.im2col')}, {start}, {offsets}}}"
    return f"emulator::start_tensor_copy({target}, (void*){tensor_map}, {at}, {mbarrier})"


def wgmma(columns, kind, sums, left, right, adds, left_sign, right_sign, *transposes):
    registers, in_registers = items(bare(sums)), left.startswith("{")
    if int(columns) not in range(8, 257, 8) or 2 * len(registers) != int(columns):
        raise UnavailableError(f"no wgmma has {columns} columns in {len(registers)} registers")
    if len(transposes) != 2 - in_registers:
        raise UnavailableError("wgmma needs one flag to transpose each operand in shared memory")
    fields = [columns, int(kind == "bf16"), int(in_registers)]
    fields += [0, right, left] if in_registers else [left, right, "{}"]
    fields += [f"bool({adds})", f"{left_sign} * {right_sign}"]
    fields += [f"bool({each})" for each in (0, *transposes)[-2:]]
    return (
        f"float* const _sums[] = {{{', '.join(f'&{each}' for each in registers)}}}; "
        f"emulator::start_product({{{', '.join(map(str, fields))}, _sums}})"
    )


OWN, ANY = r"\.shared(?:::cta)?", r"\.shared(::cta|::cluster)?"
ORDER = r"(?:\.(?:acquire|release|relaxed))?(?:\.(?:cta|cluster))?"
TO_SHARED = r"\.shared::(?:cta|cluster)\.global"
COUNTED = r"\.mbarrier::complete_tx::bytes"
VALUES = r"(?:\.v[24])?\.[bsuf](16|32|64)"

# The oldest architecture, the opcode, and its C++. That is a format or a function, of the opcode's
# groups and then the operands, of which an address has lost its brackets.
INSTRUCTIONS = [
    (0, r"mov\.\w+", "ptx::move({}, {})"),
    (0, r"bra(?:\.uni)?", "goto {}"),
    (0, r"selp\.\w+", "{0} = {3} ? {1} : {2}"),
    (
        0,
        rf"setp\.({'|'.join(COMPARISONS)})\.([bsuf]\d+)",
        lambda how, kind, to, a, b: (
            f"{to} = ({TYPES[kind]}){a} {COMPARISONS[how]} ({TYPES[kind]}){b}"
        ),
    ),
    (0, r"ex2\.approx\.f32", "{} = exp2f({})"),
    (0, r"ex2\.approx\.ftz\.f32", "{} = ptx::flush(exp2f({}))"),
    (80, r"cvt\.rn\.f16x2\.f32", "ptx::move({0}, __floats2half2_rn({2}, {1}))"),
    (80, r"cvt\.rn\.bf16x2\.f32", "ptx::move({0}, __floats2bfloat162_rn({2}, {1}))"),
    (80, r"cvt\.rna\.tf32\.f32", "{} = ptx::round_to_tf32({})"),
    (0, r"bar(?:rier)?\.sync(?:\.aligned)?", lambda *of: f"emulator::barrier({', '.join(of)})"),
    (
        0,
        rf"ld(?:\.volatile)?{ANY}{VALUES}",
        lambda space, bits, to, at: f"ptx::load<{bits} / 8>({reach(space)}, {at}, {bare(to)})",
    ),
    (
        0,
        rf"st(?:\.volatile)?{ANY}{VALUES}",
        lambda space, bits, at, of: f"ptx::store<{bits} / 8>({reach(space)}, {at}, {bare(of)})",
    ),
    (
        75,
        rf"ldmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?{OWN}\.b16",
        lambda trans, to, at: f"ptx::load_matrices<{int(bool(trans))}>({at}, {bare(to)})",
    ),
    *(
        (
            oldest,
            rf"mma\.sync\.aligned\.m16n8k({depth})\.row\.col\.f32\.({kind})\.\2\.f32",
            lambda k, t, d, *of: f"ptx::mma<{TYPES[t]}, {k}>({bare(d)}, {{{', '.join(of)}}})",
        )
        for oldest, depth, kind in [(75, "8", "f16"), (80, "8|16", "b?f16")]
    ),
    (
        80,
        r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.tf32\.tf32\.f32",
        lambda d, *of: f"ptx::mma_tf32({bare(d)}, {{{', '.join(of)}}})",
    ),
    *(
        (
            oldest,
            rf"mma\.sync\.aligned\.m({rows})n8k({depth})\.row\.col\.s32\.([su]8)\.([su]8)\.s32",
            lambda m, k, a, b, d, *of: (
                f"ptx::mma_bytes<{TYPES[a]}, {TYPES[b]}, {m}, {k}>({{{', '.join(of)}}}, {bare(d)})"
            ),
        )
        for oldest, rows, depth in [(75, 8, 16), (80, 16, 32)]
    ),
    (
        80,
        rf"cp\.async\.c[ag]{OWN}\.global(?:\.L2::\d+B)?",
        lambda to, of, size, read=None: f"ptx::copy<{size}>({to}, (void*)({of}), {read or size})",
    ),
    (80, r"cp\.async\.commit_group", "emulator::close_copy_group()"),
    (80, r"cp\.async\.wait_group", "emulator::wait_for_copy_groups({})"),
    (80, r"cp\.async\.wait_all", "emulator::close_copy_group(), emulator::wait_for_copy_groups(0)"),
    (
        80,
        rf"cp\.async\.mbarrier\.arrive(\.noinc)?{OWN}\.b64",
        lambda counted, at: f"emulator::arrive_after_copies({at}, {int(bool(counted))})",
    ),
    (80, rf"mbarrier\.init{OWN}\.b64", "emulator::init_mbarrier({}, {})"),
    (80, rf"mbarrier\.arrive(){ORDER}{ANY}\.b64", arrive),
    (90, rf"mbarrier\.arrive(\.expect_tx){ORDER}{ANY}\.b64", arrive),
    (
        90,
        rf"mbarrier\.expect_tx{ORDER}{ANY}\.b64",
        lambda space, at, size: f"emulator::expect_bytes({at}, {size}, {reach(space)})",
    ),
    (80, rf"mbarrier\.test_wait\.parity{ORDER}{OWN}\.b64", "{} = emulator::try_wait({}, {})"),
    (90, rf"mbarrier\.try_wait\.parity{ORDER}{OWN}\.b64", "{} = emulator::try_wait({}, {})"),
    (90, rf"fence\.proxy\.async(?:{OWN}|\.shared::cluster)?", "emulator::fence_async_proxy()"),
    (
        90,
        rf"cp\.async\.bulk{TO_SHARED}{COUNTED}",
        "emulator::start_bulk_copy({}, (void*)({}), {}, {})",
    ),
    (90, rf"cp\.async\.bulk\.tensor\.([1-5])d{TO_SHARED}(\.tile|\.im2col)?{COUNTED}", tensor_copy),
    (90, r"mapa\.shared::cluster\.u32", "{} = emulator::address_in_block({}, {})"),
    (90, rf"barrier\.cluster\.arrive{ORDER}(?:\.aligned)?", "emulator::arrive_in_cluster()"),
    (90, rf"barrier\.cluster\.wait{ORDER}(?:\.aligned)?", "emulator::wait_for_cluster()"),
    (90, r"griddepcontrol\.wait", "emulator::wait_for_launch_ahead()"),
    # These change only when things happen, or an order that fibers keep anyway.
    (0, r"prefetch\.global\.L2|fence\.(?:sc|acq_rel)\.(?:cta|gpu)", ""),
    (90, r"griddepcontrol\.launch_dependents|prefetch(?:\.param|\.const)?\.tensormap", ""),
    (90, r"fence\.(?:mbarrier_init\.release|sc|acq_rel)\.cluster", ""),
    (HOPPER_ONLY, r"wgmma\.fence\.sync\.aligned", "emulator::fence_products()"),
    (HOPPER_ONLY, r"wgmma\.commit_group\.sync\.aligned", "emulator::close_product_group()"),
    (HOPPER_ONLY, r"wgmma\.wait_group\.sync\.aligned", "emulator::wait_for_product_groups({})"),
    (HOPPER_ONLY, r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2", wgmma),
]


def require(oldest, what, architecture):
    number = int(architecture.rstrip("af"))
    if architecture != oldest if oldest == HOPPER_ONLY else number < oldest:
        raise UnavailableError(f"{what} needs sm_{oldest}, and this code is for sm_{architecture}")


def instruction(opcode, operands, architecture):
    if re.match(r"(ld|st|mbarrier)\..*::cluster", opcode):
        require(90, opcode, architecture)
    for oldest, pattern, write in INSTRUCTIONS:
        if match := re.fullmatch(pattern, opcode):
            require(oldest, opcode, architecture)
            values = [*match.groups(), *(each.strip("[]") for each in items(operands))]
            return write(*values) if callable(write) else write.format(*values)
    raise UnavailableError(f"the emulator lacks the instruction {opcode}")


def program(text, architecture, serial):
    """Return the C++ of some PTX, in which the operand %i is `_i`."""

    def special(match):
        if match[1] not in SPECIAL_REGISTERS:
            raise UnavailableError(f"the emulator lacks the register %{match[1]}")
        oldest, value = SPECIAL_REGISTERS[match[1]]
        require(oldest, f"%{match[1]}", architecture)
        return value

    text = re.sub(r"%(\d+)", r"_\1", text.replace("%=", ""))
    text = re.sub(r"\b0[fF]([0-9a-fA-F]{8})\b", r"__uint_as_float(0x\1)", text)
    # A label in C++ belongs to the whole function.
    for label in re.findall(r"(?<![\w.:])(\w+):(?!:)", text):
        text = re.sub(rf"\b{label}\b", f"{label}_{serial}", text)
    code = []
    for statement in re.sub(r"%+([a-z]\w*)", special, text).split(";"):
        scopes, guard, opcode, operands = re.fullmatch(
            r"((?:[\s{}]|\w+:(?!:))*)(?:@(!?\w+)\s+)?([\w.:]*)(.*)", statement, re.DOTALL
        ).groups()
        code.append(scopes.replace(":", ":;"))
        if opcode.startswith(".reg"):
            kind, names = (opcode.removeprefix(".reg") + operands).split(None, 1)
            code.append(f"{TYPES[kind[1:]]} {names};")
        elif opcode:
            condition = f"if ({guard}) " if guard else ""
            code.append(f"{condition}{{ {instruction(opcode, operands, architecture)}; }}")
    return " ".join(code)


def statement(sections, architecture, serial):
    text = "".join(each[1:-1] for each in re.findall(STRING, sections[0]))
    bindings = []
    for i, operand in enumerate(each for section in sections[1:3] for each in items(section)):
        writes, letter, value = re.fullmatch(r'"([=+]?)&?(\w)"(.*)', operand, re.DOTALL).groups()
        kind = CONSTRAINTS[letter] + "&" * bool(writes)
        bindings.append(f"{'' if writes else 'const '}{kind} _{i} = ({kind}){value};")
    body = program(re.sub(r"\\[nt]", " ", text), architecture, serial)
    return f"({{ {' '.join(bindings)} {body} }})"


def translate_assembly(source, architecture):
    """Replace each asm statement. `architecture` is as in "80" or "90a"."""
    refusals, pieces, position, serials = [], [], 0, itertools.count()
    while match := STATEMENT.search(source, position):
        if not match[1]:
            pieces.append(source[position : match.end()])
            position = match.end()
            continue
        sections, end = split(source, ":", match.end())
        serial = next(serials)
        try:
            code = statement(sections, architecture, serial)
        except UnavailableError as error:
            # As with ptxas, it is an error only in code that a kernel can reach.
            refusals.append(f'void _refuse_{serial}() __attribute__((error("{error}")));\n')
            code = f"_refuse_{serial}()"
        pieces += [source[position : match.start()], code]
        position = end + 1
    return "".join([*refusals, *pieces, source[position:]])
