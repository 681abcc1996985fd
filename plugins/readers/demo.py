"""A generated shop, whose customers have tastes and buy things that go together."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import Catalogue, DataConfig, Log, Reader, register, setting

# Within a department, each product is a likely next purchase after the one before it.
_DEPARTMENTS = {
    "Coffee": "Espresso Machine, Coffee Grinder, Bean Canister, Tamper, Milk Jug, Espresso Cups",
    "Tea": "Kettle, Teapot, Tea Strainer, Tea Caddy, Teacups, Tea Cosy",
    "Baking": "Stand Mixer, Mixing Bowl, Whisk, Cake Tin, Cooling Rack, Cake Stand",
    "Cooking": "Frying Pan, Spatula, Saucepan, Colander, Chef's Knife, Chopping Board",
    "Dining": "Dinner Plates, Soup Bowls, Cutlery Set, Tablecloth, Napkins, Candlesticks",
    "Bedroom": "Duvet, Duvet Cover, Pillows, Pillowcases, Fitted Sheet, Bedspread",
    "Bathroom": "Bath Towel, Hand Towel, Bath Mat, Shower Curtain, Soap Dish, Bathrobe",
    "Garden": "Plant Pot, Trowel, Gardening Gloves, Watering Can, Secateurs, Wheelbarrow",
    "Camping": "Tent, Sleeping Bag, Sleeping Mat, Camping Stove, Mess Tin, Lantern",
    "Hiking": "Hiking Boots, Wool Socks, Rucksack, Rain Jacket, Walking Poles, Compass",
    "Cycling": "City Bike, Bike Helmet, Bike Lock, Bike Lights, Tyre Pump, Pannier",
    "Running": "Running Shoes, Running Shorts, Running Top, Sports Watch, Armband, Foam Roller",
    "Yoga": "Yoga Mat, Yoga Block, Yoga Strap, Leggings, Bolster, Meditation Cushion",
    "Swimming": "Swimsuit, Goggles, Swim Cap, Kickboard, Flippers, Dry Bag",
    "Travel": "Suitcase, Luggage Tag, Packing Cubes, Wash Bag, Neck Pillow, Eye Mask",
    "Office": "Desk, Office Chair, Desk Lamp, Monitor Stand, Keyboard, Mouse",
    "Stationery": "Notebook, Fountain Pen, Ink Bottle, Pencil Case, Letter Paper, Envelopes",
    "Painting": "Easel, Canvas, Paint Box, Paintbrushes, Palette, Picture Frame",
    "Photography": "Camera, Camera Strap, Zoom Lens, Camera Bag, Tripod, Photo Album",
    "Music": "Guitar, Guitar Strap, Plectrums, Capo, Amplifier, Music Stand",
    "Dogs": "Dog Bed, Dog Bowl, Dog Collar, Dog Lead, Chew Toy, Dog Coat",
    "Cats": "Cat Basket, Cat Bowl, Litter Tray, Scratching Post, Toy Mouse, Cat Carrier",
    "Baby": "Cot, Baby Blanket, Pushchair, Changing Bag, High Chair, Bib",
    "Tools": "Cordless Drill, Drill Bits, Spirit Level, Tape Measure, Toolbox, Workbench",
}
_COLOURS = ("Black", "White", "Navy", "Red", "Green", "Yellow")
_BRANDS = ("Alder", "Brightwell", "Cobalt", "Dunlin", "Elmstead", "Fernhill", "Gannet", "Harrow")
_NEW_PRODUCTS = {  # listed, but without events
    "Coffee": "Espresso Jug",
    "Tea": "Tea Tray",
    "Baking": "Cake Slice",
    "Camping": "Camping Kettle",
    "Cycling": "Bike Bell",
    "Yoga": "Yoga Towel",
    "Music": "Guitar Stand",
    "Dogs": "Dog Blanket",
}
_DEPARTMENT_SIZE = 6
_START_TIME, _DAY_COUNT = np.datetime64("2024-01-01", "s"), 180


@dataclass
class DemoConfig(DataConfig):
    customers: int = setting(3000, "How many customers to generate.", at_least=1, at_most=10**6)
    seed: int = setting(0, "The seed of the data, independent of the run's seed.", at_least=0)


@register
class Demo(Reader[DemoConfig]):
    def read(self) -> Log:
        return generate(self.config.customers, self.config.seed)


def generate(customers: int, seed: int) -> Log:
    """Return the events of `customers` generated customers, with the item table."""
    rng = np.random.default_rng(seed)
    departments, colours = len(_DEPARTMENTS), len(_COLOURS)
    lengths = rng.lognormal(2.35, 0.5, customers).astype(np.int64).clip(3, 60)
    shape = (customers, int(lengths.max()))  # Histories are truncated to `lengths` below.

    # A customer likes a department, the one beside it and one more, and mostly one colour.
    tastes = _sample_zipf(rng, departments, 0.6, (customers, 3))
    tastes[:, 1] = tastes[:, 0] ^ 1
    preferred = np.take_along_axis(tastes, _sample_zipf(rng, 3, 0.7, shape), axis=1)
    department = np.where(
        rng.random(shape) < 0.85, preferred, _sample_zipf(rng, departments, 0.6, shape)
    )
    product = department * _DEPARTMENT_SIZE + _sample_zipf(rng, _DEPARTMENT_SIZE, 1.0, shape)
    favourite = _sample_zipf(rng, colours, 0.8, (customers, 1))
    colour = np.where(rng.random(shape) < 0.4, favourite, _sample_zipf(rng, colours, 0.8, shape))

    # A purchase often leads to its complement, and sometimes to itself in another colour.
    draws = rng.random(shape)
    for step in range(1, shape[1]):
        previous = product[:, step - 1]
        complement = (draws[:, step] < 0.5) & (previous % _DEPARTMENT_SIZE < _DEPARTMENT_SIZE - 1)
        variant = draws[:, step] > 0.88
        product[:, step] = np.select(
            [complement, variant], [previous + 1, previous], product[:, step]
        )
        other_colour = (colour[:, step - 1] + rng.integers(1, colours, customers)) % colours
        colour[variant, step] = other_colour[variant]

    items = (product * colours + colour)[np.arange(shape[1]) < lengths[:, None]]
    users = np.arange(customers, dtype=np.int32).repeat(lengths)
    seconds = _sample_seconds(rng, users, lengths)
    order = np.argsort(seconds, kind="stable")
    catalogue = _build_catalogue()
    return Log(
        label="demo",
        users=users[order],
        items=items[order].astype(np.int32),
        user_ids=[f"C{index + 1:04}" for index in range(customers)],
        catalogue=catalogue.take(np.arange(departments * _DEPARTMENT_SIZE * colours)),
        ordered=True,
        times=(_START_TIME.astype(np.int64) + seconds[order]) * 10**9,
        dated=True,
        synthetic=True,
        listed=catalogue,
    )


def _sample_zipf(
    rng: np.random.Generator, choice_count: int, exponent: float, shape: tuple[int, int]
) -> NDArray[np.int64]:
    weights = np.arange(1, choice_count + 1) ** -exponent
    return rng.choice(choice_count, shape, p=weights / weights.sum())


def _sample_seconds(
    rng: np.random.Generator, users: NDArray[np.int32], lengths: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return [events] times that increase strictly within each history, from a random start."""
    span = _DAY_COUNT * 86_400 - int(lengths.max())
    arrival = rng.integers(0, span * 3 // 4, len(lengths))
    seconds = np.sort(rng.integers(arrival[users], span) + users * np.int64(span)) % span
    steps = np.arange(len(users)) - (lengths.cumsum() - lengths)[users]
    return np.asarray(seconds + steps)


def _build_catalogue() -> Catalogue:
    """Return all items, with the new products last. Adjacent departments share a brand."""
    entries = [
        (product, colour, department)
        for department, products in _DEPARTMENTS.items()
        for product in products.split(", ")
        for colour in _COLOURS
    ]
    entries += [(product, _COLOURS[0], department) for department, product in _NEW_PRODUCTS.items()]
    brands = {name: _BRANDS[n // 2 % len(_BRANDS)] for n, name in enumerate(_DEPARTMENTS)}
    descriptions: list[str | None] = [
        f"{product} in {colour.lower()}, from our {department.lower()} range."
        for product, colour, department in entries
    ]
    return Catalogue(
        ids=[f"P{index + 1:03}" for index in range(len(entries))],
        names=[f"{product} ({colour})" for product, colour, _ in entries],
        categories=[[department] for *_, department in entries],
        columns={"brand": [[brands[key]] for *_, key in entries], "description": descriptions},
    )
