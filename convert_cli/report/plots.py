"""The page's plots, as inline SVG that takes its colours from the page's style sheet."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from convert_cli.parity.record import Report, Variant
from convert_cli.report import numbers, views
from convert_cli.report.text import clipped, visible

_FP16_MAX = 65504.0
# The range of a log axis. Values beyond it are drawn on its edge.
_SMALLEST, _LARGEST = 1e-12, 1e39

_MARKERS = "osD^vp"
_SERIES = [f"series-{number}" for number in range(len(_MARKERS))]
# matplotlib takes no CSS variable for a colour, so it draws with these stand-ins.
_COLOURS = {name: f"#abcd{number:02x}" for number, name in enumerate(["text", "muted", "line", "fail", *_SERIES])}

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.parse_math": False,
    "text.color": _COLOURS["text"],
    "font.size": 10.5,
    "axes.edgecolor": _COLOURS["line"],
    "axes.labelcolor": _COLOURS["muted"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": _COLOURS["line"],
    "xtick.color": _COLOURS["line"],
    "xtick.labelcolor": _COLOURS["muted"],
    "ytick.labelcolor": _COLOURS["muted"],
    "ytick.major.size": 0,
    "lines.linewidth": 1.4,
    "lines.markersize": 3.2,
}


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: str


def draw(report: Report) -> list[Plot]:
    plots: list[tuple[str, str, Callable[[Axes, Report], None]]] = []
    if any(variant.layers for variant in report.variants):
        plots += [
            ("Error by layer", "The error of each layer's output, relative to the size of PyTorch's.", _errors),
            ("Peak activation by layer", "Each layer's largest output. The grey band is PyTorch's.", _peaks),
        ]
    view = views.of(report.variants[0])
    if view.has_tokens:
        plots.append(("KL by position", "The highest KL at each position, over all probes.", _positions))
    plots.append((f"Size against {view.error_name}", f"{view.error_caption} A bar marks its limit.", _sizes))
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser's fonts draw the text. matplotlib's only measure it.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        return [
            Plot(title, caption, _svg(paint, report, title, f"plot{number}"))
            for number, (title, caption, paint) in enumerate(plots)
        ]


def series(number: int) -> int:
    """Which of the style sheet's colours a variant has."""
    return number % len(_SERIES)


def _errors(axes: Axes, report: Report) -> None:
    _log_axis(axes, (layer.error for variant in report.variants for layer in variant.layers))
    for number, variant in enumerate(report.variants):
        errors = [layer.error for layer in variant.layers]
        _series(axes, number, range(len(errors)), errors)
        if variant.first_diverging_layer is not None:
            axes.axvline(variant.first_diverging_layer, color=_colour(number), linestyle=":")
    _layer_axis(axes)


def _peaks(axes: Axes, report: Report) -> None:
    reference = [layer.reference_peak for layer in max((variant.layers for variant in report.variants), key=len)]
    peaks = [[layer.package_peak for layer in variant.layers] for variant in report.variants]
    _log_axis(axes, [_FP16_MAX, *reference, *(peak for one in peaks for peak in one)])
    axes.plot(_within(axes, reference), color=_COLOURS["muted"], alpha=0.3, linewidth=8, solid_capstyle="round")
    axes.axhline(_FP16_MAX, color=_COLOURS["fail"], linestyle="--", linewidth=1)
    axes.annotate(
        f"fp16's limit, {_FP16_MAX:,.0f}",
        (0, _FP16_MAX),
        (2, 4),
        xycoords=axes.get_yaxis_transform(),
        textcoords="offset points",
        color=_COLOURS["fail"],
    )
    for number, one in enumerate(peaks):
        _series(axes, number, range(len(one)), one)
    _layer_axis(axes)


def _positions(axes: Axes, report: Report) -> None:
    variants = [variant for variant in report.variants if isinstance(variant, Variant)]
    highest: list[dict[int, float]] = [{} for _ in variants]
    for kls, variant in zip(highest, variants, strict=True):
        for position in (position for probe in variant.probes for position in probe.positions):
            kls[position.index] = max(kls.get(position.index, 0.0), position.kl, key=numbers.severity)
    _log_axis(axes, (kl for kls in highest for kl in kls.values()))
    for number, kls in enumerate(highest):
        _series(axes, number, list(kls), list(kls.values()), joined=False)
    last = max((index for kls in highest for index in kls), default=0)
    if last > 256:
        # Most positions are early ones, and a few are at the context's end.
        axes.set_xscale("symlog", base=4, linthresh=16)
        axes.set_xlim(-1, last * 1.2)
        axes.xaxis.set_major_formatter("{x:,.0f}")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("position")


def _sizes(axes: Axes, report: Report) -> None:
    pairs = [(view.error(view.variant), view.error_limit()) for view in map(views.of, report.variants)]
    _log_axis(axes, (value for pair in pairs for value in pair if value is not None))
    largest = max(max(variant.bytes for variant in report.variants), 1)
    unit, name = (1e9, "GB") if largest >= 2e9 else (1e6, "MB")
    for number, (variant, (error, limit)) in enumerate(zip(report.variants, pairs, strict=True)):
        size = variant.bytes / unit
        if limit is not None:
            axes.plot([size], _within(axes, [limit]), marker="_", markersize=16, color=_colour(number))
        _series(axes, number, [size], [error], markersize=7)
        (height,) = _within(axes, [min(numbers.severity(error), _LARGEST)])
        label = clipped(visible(variant.name), 16)
        axes.annotate(label, (size, height), (10, 0), textcoords="offset points", va="center", annotation_clip=False)
    axes.set_xlim(0, largest / unit * 1.25)
    axes.set_xlabel(f"size ({name})")


def _layer_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("layer")


def _log_axis(axes: Axes, values: Iterable[float]) -> None:
    powers = [math.log10(min(max(value, _SMALLEST), _LARGEST)) for value in values if 0 < value < math.inf] or [0]
    axes.set_yscale("log")
    axes.set_ylim(10.0 ** math.floor(min(powers) - 0.1), 10.0 ** math.ceil(max(powers) + 0.4))
    axes.yaxis.set_major_locator(LogLocator(numticks=8))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(_power_of_ten))


def _power_of_ten(value: float, _tick: int | None) -> str:
    power = round(math.log10(value))
    return f"{value:g}" if -1 <= power <= 2 else f"1e{power}"


def _within(axes: Axes, values: Sequence[float]) -> list[float]:
    """Values held to the axis, with a gap for each that is not finite."""
    low, high = axes.get_ylim()
    return [min(max(value, low), high) if math.isfinite(value) else math.nan for value in values]


def _colour(number: int) -> str:
    return _COLOURS[_SERIES[series(number)]]


def _series(
    axes: Axes, number: int, xs: Sequence[float], ys: Sequence[float], joined: bool = True, markersize: float = 3.2
) -> None:
    axes.plot(
        xs,
        _within(axes, ys),
        marker=_MARKERS[series(number)],
        markersize=markersize,
        markeredgewidth=0,
        linestyle="-" if joined else "",
        color=_colour(number),
        clip_on=False,
        gid=f"variant{number}",
    )
    # Left out, these would make the worst result look like no result.
    if lost := [x for x, y in zip(xs, ys, strict=True) if not math.isfinite(y)]:
        top = [axes.get_ylim()[1]] * len(lost)
        axes.plot(lost, top, "x", markersize=6, color=_colour(number), clip_on=False, gid=f"nonfinite{number}")


def _svg(paint: Callable[[Axes, Report], None], report: Report, title: str, prefix: str) -> str:
    figure = Figure(figsize=(5.2, 2.9))
    paint(figure.add_axes((0.105, 0.17, 0.875, 0.79)), report)
    file = io.BytesIO()
    figure.savefig(
        file, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"], None)
    )
    root = ElementTree.fromstring(file.getvalue())
    for element in root.iter():
        _inline(element, prefix)
    # In a page, an SVG's style element would apply to the whole document.
    for definitions in root.findall("defs[style]"):
        root.remove(definitions)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": title}
    return re.sub(r">\s+<", "><", ElementTree.tostring(root, encoding="unicode"))


def _inline(element: ElementTree.Element, prefix: str) -> None:
    """Drop the namespaces, keep ids apart from the other plots', and take colours and fonts from the page."""
    element.tag = element.tag.rpartition("}")[2]
    attributes = {name.rpartition("}")[2]: " ".join(value.split()) for name, value in element.attrib.items()}
    for name, start in (("id", ""), ("href", "#"), ("clip-path", "url(#")):
        if name in attributes:
            attributes[name] = f"{start}{prefix}-{attributes[name].removeprefix(start)}"
    if "style" in attributes:
        style = re.sub(r"font-family:[^;]*;? ?", "", attributes["style"])
        for name, colour in _COLOURS.items():
            style = style.replace(colour, f"var(--{name})")
        attributes["style"] = style
    element.attrib = attributes
