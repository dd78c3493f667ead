"""`review`, `bench` and `cost`: whether a plan is sound, and what it will take."""

from steadygpt.seams.addon import Addon, Command


class Review(Addon):
    commands = {
        "review": Command(
            "review_command",
            "Check a plan before it spends the compute",
            parses_itself=True,
            parsers="parsers",
        ),
        "bench": Command("bench_command", "Measure this machine's devices", uses_lightning=True),
        "cost": Command(
            "cost_command", "Predict what a GPU would gain", parses_itself=True, parsers="parsers"
        ),
    }


ADDON = Review()
