"""A graph that carries its own inputs, and the seeded data that generated scripts are written with."""

import numpy as np

import dynfuse as df
from dynfuse.ir.types import integer_range


class Example(df.Graph):
    def __init__(self, precision=None):
        super().__init__()
        self.precision, self.arrays, self.cuts, self.settings = precision, {}, [], {}

    @property
    def options(self):
        return {"precision": self.precision, "settings": self.settings, "cut_after": self.cuts}

    def given(self, array, quant=None, name=None):
        """An input that will be fed `array`."""
        x = self.input(name or f"x{len(self.inputs)}", array.shape, array.dtype, quant=quant)
        self.arrays[x.name] = array
        return x

    def cut(self, tensor):
        self.cuts.append(tensor.name)

    def steer(self, tensor, settings):
        self.settings[tensor.name] = settings


def side_by_side(examples):
    """One example that holds them all, so that they share a run of the compiler. Names start with "0/", "1/"..."""
    (precision,) = {example.precision for example in examples}
    whole = Example(precision)
    for number, example in enumerate(examples):
        new = {}
        for x in example.live():
            name = f"{number}/{x.name}"
            if x.name in example.arrays:
                new[x] = whole.given(example.arrays[x.name], x.quant, name)
            else:
                new[x] = whole.adopt(x, [new[source] for source in x.inputs], name)
            if x.name in example.cuts:
                whole.cut(new[x])
            if x.name in example.settings:
                whole.steer(new[x], example.settings[x.name])
        for name, x in example.outputs.items():
            whole.output(new[x], f"{number}/{name}")
    return whole


def floats(seed, shape, dtype="float32", scale=1.0, special=False):
    """Normal values. With `special`, a few are NaN, infinite, zero or far out."""
    random = np.random.default_rng(seed)
    values = np.asarray(random.normal(0, scale, shape))
    if special and values.size:
        places = random.integers(0, values.size, 1 + values.size // 200)
        values.flat[places] = random.choice([np.nan, np.nan, np.inf, -np.inf, 0.0, -0.0, 100.0, -100.0], len(places))
    return values.astype(dtype)


def integers(seed, shape, dtype, low=None, high=None):
    """From `low` to `high` inclusive, with more than their share of those two."""
    random, (least, most) = np.random.default_rng(seed), integer_range(dtype)
    low, high = least if low is None else low, most if high is None else high
    values = random.integers(low, high, shape, np.int64, endpoint=True)
    ends = random.random(shape)
    return np.where(ends < 0.04, low, np.where(ends > 0.96, high, values)).astype(dtype)


def peaked(seed, shape, dtype, centre):
    """As trained weights are: near their zero point, but for a few that reach the ends of the range."""
    random, (least, most) = np.random.default_rng(seed), integer_range(dtype)
    return np.clip(np.rint(centre + random.standard_t(3, shape) * 12), least, most).astype(dtype)


def scales(seed, count, around):
    return around * np.random.default_rng(seed).uniform(0.5, 2, count)
