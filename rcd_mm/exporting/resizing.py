"""The front of a graph: from uint8 photos of any size to the pixels that the network sees.

ONNX's own Resize has an antialias option, which OpenCV and TensorRT lack. So each axis is multiplied by a matrix of
filter weights, which the graph computes from the photo's size. That needs only operators that every runtime has.
"""

import onnx_ir as ir

from rcd_mm.exporting.graphs import chained, graph_from_text
from rcd_runtime.images.framing import Framing, Resize
from rcd_runtime.predict.onnx_model import INPUT

_NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "four": 4, "five": 5, "eight": 8, "white": 255}


def as_planes(height: int | str, width: int | str) -> ir.Model:
    """From N x H x W x 3 in uint8 to N x 3 x H x W in float32. TensorRT can do nothing with uint8 but cast it."""
    return graph_from_text(
        f"(uint8[batch, {height}, {width}, 3] {INPUT}) => (float[batch, 3, {height}, {width}] planes)",
        f"levels = Cast<to = 1>({INPUT}) planes = Transpose<perm = [0, 3, 1, 2]>(levels)",
    )


def framing_graph(framing: Framing) -> ir.Model:
    *earlier, last = framing.resizes
    stages = [*(_resize_graph(each, None) for each in earlier), _resize_graph(last, framing.size)]
    return chained(as_planes("height", "width"), *stages)


def _resize_graph(resize: Resize, crop: tuple[int, int] | None) -> ir.Model:
    """One resize. With a `crop`, only that centre of the result is computed."""
    a = resize.sharpness
    numbers = {**_NUMBERS, "side": resize.short_side, "a": a, "a_2": a + 2, "a_3": a + 3}
    for axis, length, kept in zip("hw", resize.size or (0, 0), crop or (0, 0), strict=True):
        numbers |= {f"{axis}_fixed": length, f"{axis}_crop": kept}
    text = " ".join(f"{name} = Constant<value = float {{{float(value)}}}>()" for name, value in numbers.items())
    text += """
        h_index = Constant<value = int64 {2}>()
        w_index = Constant<value = int64 {3}>()
        as_column = Constant<value = int64[2] {-1, 1}>()
        shape = Shape(planes)
        lengths = Cast<to = 1>(shape)
        h_full = Gather(lengths, h_index)
        w_full = Gather(lengths, w_index)
    """
    text += _block_side(resize.reduces)
    for axis in "hw":
        text += f"{axis}_blocks = Div({axis}_full, block) {axis}_from = Ceil({axis}_blocks)\n"
    text += "shorter = Min(h_from, w_from)\n"
    for axis in "hw":
        text += _filter_weights(resize, crop is not None).replace("@", f"{axis}_")
    # Pillow too resizes the rows first, and rounds to 8 bits after each axis. OpenCV rounds only at the end.
    between = "Clip(narrow_levels, zero, white)" if resize.antialias else "Identity(narrow)"
    text += f"""
        w_turned = Transpose<perm = [1, 0]>(w_weights)
        narrow = MatMul(planes, w_turned)
        narrow_levels = Round(narrow)
        narrow_pixels = {between}
        small = MatMul(h_weights, narrow_pixels)
        small_levels = Round(small)
        pixels = Clip(small_levels, zero, white)
    """
    height, width = crop or resize.size or ("?", "?")
    return graph_from_text(f"(float[batch, 3, ?, ?] planes) => (float[batch, 3, {height}, {width}] pixels)", text)


def _block_side(reduces: bool) -> str:
    """`block`: the side of the squares that are averaged first. It is 1 + 1 + 2 + 4, as far as each doubling fits."""
    if not reduces:
        return "block = Identity(one)\n"
    text = "least = Min(h_full, w_full) room = Div(least, side)\n"
    for factor, gain in (("two", "one"), ("four", "two"), ("eight", "four")):
        text += f"""
            times_{factor} = Div(room, {factor})
            whole_{factor} = Floor(times_{factor})
            fits_{factor} = Min(whole_{factor}, one)
            gain_{factor} = Mul(fits_{factor}, {gain})
        """
    return text + "to_two = Add(one, gain_two) to_four = Add(to_two, gain_four) block = Add(to_four, gain_eight)\n"


def _filter_weights(resize: Resize, crops: bool) -> str:
    """`@weights`: for one axis, a row for each new pixel and a column for each old one. `@` stands for the axis."""
    if resize.size:
        text = "@to = Identity(@fixed)"
    else:
        whole = "Floor" if resize.rounds_down else "Round"
        text = f"@product = Mul(@from, side) @exact = Div(@product, shorter) @to = {whole}(@exact)"
    text += f"""
        @kept = Identity({"@crop" if crops else "@to"})
        @spare = Sub(@to, @kept)
        @margin = Mul(@spare, half)
        @skipped = Round(@margin)
        @first = Add(@skipped, half)
        @steps = Range(zero, @kept, one)
        @new = Add(@steps, @first)
        @scale = Div(@from, @to)
        @centre_row = Mul(@new, @scale)
        @centres = Reshape(@centre_row, as_column)
        @old = Range(zero, @full, one)
        @in_blocks = Div(@old, block)
        @block = Floor(@in_blocks)
        @sources = Add(@block, half)
        @offsets = Sub(@sources, @centres)
        @width = {"Max(@scale, one)" if resize.antialias else "Identity(one)"}
        @scaled = Div(@offsets, @width)
        @distances = Abs(@scaled)
        @near = Clip(@distances, zero, one)
    """
    # ((a + 2) t - (a + 3)) t^2 + 1 up to 1, and a (((t - 5) t + 8) t - 4) up to 2. Each is zero at its ends.
    cubic = """
        @far = Clip(@distances, one, two)
        @n1 = Mul(@near, a_2)  @n2 = Sub(@n1, a_3)  @n3 = Mul(@n2, @near)  @n4 = Mul(@n3, @near)  @n5 = Add(@n4, one)
        @f1 = Sub(@far, five)  @f2 = Mul(@f1, @far)  @f3 = Add(@f2, eight)  @f4 = Mul(@f3, @far)  @f5 = Sub(@f4, four)
        @f6 = Mul(@f5, a)
        @filter = Add(@n5, @f6)
    """
    text += cubic if resize.cubic else "@filter = Sub(one, @near)"
    text += " @axis = Constant<value = int64[1] {1}>() @sums = ReduceSum(@filter, @axis)\n"
    if resize.antialias:
        return text + "@weights = Div(@filter, @sums)\n"
    # What falls outside the photo, Pillow leaves out. OpenCV gives it to the pixel at the nearer edge.
    return f"""{text}
        @last = Sub(@full, one)  @place = Div(@centres, @from)  @side = Round(@place)  @edge = Mul(@side, @last)
        @gaps = Sub(@old, @edge)  @away = Abs(@gaps)  @inner = Min(@away, one)  @at_edge = Sub(one, @inner)
        @outside = Sub(one, @sums)  @returned = Mul(@at_edge, @outside)
        @weights = Add(@filter, @returned)
    """
