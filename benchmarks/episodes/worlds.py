"""Simulated worlds of sequential decisions. Constants are chosen on `TUNING` and figures reported on `REPORT`."""

import numpy as np
from scipy.special import expit, softmax

# A state maps names to arrays with one entry per episode. Names that start with "_" are hidden from the log.
from benchmarks.episodes.world import World, choose, sample_normals, weigh


def build_oncology() -> World:
    """Three stages and one final outcome, with a category and a missing value."""

    def start(count, rng):
        return sample_normals(rng, count, "tumour toxicity age marker") | {"_kind": rng.integers(0, 3, count)}

    def observe(s):
        marker = np.where(s["age"] > 0.8, np.nan, s["marker"])
        return s | {"marker": marker, "kind": np.array(["a", "b", "c"])[s["_kind"]]}

    def advance(s, a, step, rng):
        noise = rng.normal(size=(3, len(a)))
        response = 0.3 + 0.4 * s["_kind"] + 0.5 * np.tanh(s["marker"]) * (s["age"] <= 0.8)
        s["tumour"] = 0.9 * s["tumour"] + 0.4 - a * response + 0.4 * noise[0]
        s["toxicity"] = 0.7 * s["toxicity"] + a * (0.6 + 0.3 * s["age"]) + 0.4 * noise[1]
        outcome = 5 - np.logaddexp(0, 2 * s["tumour"]) - 0.5 * s["toxicity"].clip(0) ** 2 + 0.5 * noise[2]
        return outcome * (step == 2), False

    targets = {
        "never": lambda s, t: choose(0 * s["age"]),
        "always": lambda s, t: choose(0 * s["age"] + 1),
        "threshold": lambda s, t: choose(s["tumour"] > s["toxicity"]),
        "late": lambda s, t: choose((s["age"] < 0.5) & (t > 0)),
        "soft": lambda s, t: weigh(s["_kind"] - s["toxicity"]),
    }
    return World(
        3,
        2000,
        start,
        advance,
        lambda s, t: weigh(0.8 * s["tumour"] - 0.4 * s["age"]),
        targets,
        observe=observe,
    )


def build_machines() -> World:
    """Fifty steps of wear and maintenance, with effects that depend on a fixed property."""

    def advance(s, a, step, rng):
        noise = rng.normal(size=(4, len(a)))
        reward = 2 - 0.3 * s["wear"] ** 2 + np.sin(s["load"]) - np.array([0, 0.3, 0.9])[a] + 0.5 * noise[0]
        s["wear"] = (
            np.array([0.9, 0.7, 0.3])[a] * s["wear"]
            + 0.25
            + 0.15 * s["size"]
            + 0.1 * s["load"]
            + 0.3 * noise[1]
        )
        s["load"] = 0.8 * s["load"] + 0.2 * (a == 1) + 0.5 * noise[2]
        s["weather"] = 0.5 * s["weather"] + noise[3]
        return reward, False

    targets = {
        "light": lambda s, t: choose(0 * s["wear"] + 1, 3),
        "threshold": lambda s, t: choose(2 * (s["wear"] > 1.2), 3),
        "by_size": lambda s, t: choose((s["size"] > 0) * 1 + (s["wear"] > 1), 3, 0.2),
        "periodic": lambda s, t: choose(0 * s["wear"] + 2 * (t % 4 == 0), 3),
        "soft": lambda s, t: weigh(1 + s["load"], 2 * s["wear"] - 2),
    }
    start = lambda count, rng: sample_normals(rng, count, "wear load size weather")  # noqa: E731
    return World(50, 400, start, advance, lambda s, t: weigh(0.3 * s["load"], 0.8 * s["wear"] - 1), targets)


def build_notifications() -> World:
    """Each message adds hidden fatigue, and a hidden taste shows only in the rewards."""

    def advance(s, a, step, rng):
        noise = rng.normal(size=(3, len(a)))
        reward = (
            s["activity"]
            + 0.5 * s["_taste"]
            + a * (1 + 0.5 * s["news"] - 0.6 * s["_fatigue"])
            + 0.7 * noise[0]
        )
        s["activity"] = 0.7 * s["activity"] + 0.3 * a - 0.15 * s["_fatigue"] + 0.4 * noise[1]
        s["_fatigue"], s["news"] = 0.75 * s["_fatigue"] + 0.6 * a, noise[2]
        return reward, False

    def start(count, rng):
        return sample_normals(rng, count, "activity news _taste") | {"_fatigue": np.zeros(count)}

    targets = {
        "never": lambda s, t: choose(0 * s["news"]),
        "mostly": lambda s, t: choose(0 * s["news"] + 1, 2, 0.3),
        "news": lambda s, t: choose(s["news"] > 0.3),
        "alternate": lambda s, t: choose(0 * s["news"] + t % 2),
        "soft": lambda s, t: weigh(-s["activity"]),
    }
    logger = lambda s, t: weigh(0.6 * s["activity"] + 0.4 * s["news"] - 0.3)  # noqa: E731
    return World(12, 1000, start, advance, logger, targets, has_propensities=False)


def build_tabular(
    transitions, initial, features, logger, policies, success: int, episode_count: int
) -> World:
    """A finite process whose states beyond those of `features` are final. Reaching `success` pays 1."""
    state_count, action_count = transitions.shape[:2]
    edges = (transitions.cumsum(2) / transitions.sum(2, keepdims=True)).ravel()
    edges += np.arange(state_count * action_count).repeat(transitions.shape[2])

    def advance(s, a, step, rng):
        pairs = s["_index"] * action_count + a
        s["_index"] = np.searchsorted(edges, pairs + rng.random(len(a))) - pairs * transitions.shape[2]
        return (s["_index"] == success) * 1.0, s["_index"] >= len(features)

    def compute_value(policy: np.ndarray) -> float:
        chain = np.einsum("sa,san->sn", policy, transitions)
        values = np.zeros(state_count)
        for _ in range(100):
            values = chain[:, success] + chain[:, :state_count] @ values
        return float(np.average(values, weights=initial[:state_count]))

    return World(
        100,
        episode_count,
        lambda count, rng: {"_index": rng.choice(len(initial), count, p=initial / initial.sum())},
        advance,
        lambda s, t: logger[s["_index"]],
        {name: lambda s, t, table=table: table[s["_index"]] for name, table in policies.items()},
        exact_values={name: compute_value(policy) for name, policy in policies.items()},
        observe=lambda s: {f"x{index}": column[s["_index"]] for index, column in enumerate(features.T)},
    )


def build_tabular_targets(transitions: np.ndarray, logger: np.ndarray, success: int) -> dict[str, np.ndarray]:
    """Return targets near the logger: its mode, a flatter copy, and tilts towards good and bad actions."""
    count, values = len(logger), np.eye(transitions.shape[2])[success]
    for _ in range(200):
        action_values = transitions[:count] @ values
        values[:count] = (action_values * logger).sum(1)
    common = np.where(logger >= np.minimum(0.05, logger.max(1, keepdims=True)), action_values, np.nan)
    best, worst = (choose(find(common, 1), logger.shape[1]) for find in (np.nanargmax, np.nanargmin))
    return {
        "mode": choose(logger.argmax(1), logger.shape[1]),
        "flatter": logger**0.5 / (logger**0.5).sum(1, keepdims=True),
        "improved": best,
        "half_improved": (best + logger) / 2,
        "worsened": 0.8 * worst + 0.2 * logger,
    }


def build_ward() -> World:
    """A random finite process with 12 actions, seen through 20 features, that pays only on discharge."""
    rng = np.random.default_rng(7)
    latent, shifts = rng.normal(size=(300, 4)), 0.3 * rng.normal(size=(12, 4))
    moved = 0.9 * latent[:, None] + shifts + 0.25 * rng.normal(size=(300, 12, 4))
    stay = softmax(-np.square(moved[:, :, None] - latent).sum(3), 2)
    ends = np.stack([expit(1.3 * moved[..., 0] - 4), expit(-moved[..., 0] - 0.5 * moved[..., 1] ** 2 - 2)], 2)
    transitions = np.concatenate([stay * (1 - ends.sum(2, keepdims=True)), ends], 2)
    features = np.tanh(latent @ rng.normal(size=(4, 20)) / 2) + 0.3 * rng.normal(size=(300, 20))
    logger = softmax(0.6 * latent @ rng.normal(size=(4, 12)) + 0.7 * rng.normal(size=(300, 12)), 1)
    targets = build_tabular_targets(transitions, logger, 301)
    return build_tabular(transitions, np.ones(300), features, logger, targets, 301, 1500)


def build_heater() -> World:
    """A continuous action, with episodes that are cut off at random."""

    def advance(s, a, step, rng):
        noise = rng.normal(size=(3, len(a)))
        s["inside"] = 0.7 * s["inside"] + 0.2 * s["outside"] + 0.6 * np.tanh(a) + 0.3 * noise[0]
        s["outside"] = 0.8 * s["outside"] + 0.5 * noise[1]
        return -np.abs(s["inside"] - 0.5) - 0.1 * a**2 + 0.3 * noise[2], False

    targets = {
        "off": lambda s, t: 0 * s["inside"],
        "constant": lambda s, t: 0 * s["inside"] + 0.7,
        "feedback": lambda s, t: 0.5 - 0.8 * s["inside"],
        "forward": lambda s, t: 0.3 - 0.4 * s["outside"],
        "switch": lambda s, t: 1.0 * (s["inside"] < 0.3),
    }
    start = lambda count, rng: sample_normals(rng, count, "inside outside")  # noqa: E731
    return World(
        8, 1000, start, advance, lambda s, t: -0.3 * s["inside"], targets, action_std=0.8, cut_off_rate=0.05
    )


def build_tutor() -> World:
    """Five lessons and a final exam. Skill is hidden, and a quiz measures it with noise."""

    def start(count, rng):
        s = sample_normals(rng, count, "_skill motivation grade")
        return s | {"quiz": s["_skill"] + 0.6 * rng.normal(size=count), "_school": rng.integers(0, 5, count)}

    def observe(s):
        grade = np.where(s["_school"] == 4, np.nan, s["grade"])
        return s | {"grade": grade, "school": np.array(list("vwxyz"))[s["_school"]]}

    def advance(s, a, step, rng):
        noise = rng.normal(size=(4, len(a)))
        gap = a - 1.5 - s["_skill"]
        s["_skill"] = s["_skill"] + np.exp(-(gap**2) / 2) * expit(s["motivation"]) * 0.8 + 0.1 * noise[0]
        s["motivation"] = 0.8 * s["motivation"] - 0.2 * gap + 0.05 * s["_school"] + 0.3 * noise[1]
        s["quiz"] = s["_skill"] + 0.6 * noise[2]
        return (60 + 10 * s["_skill"] + 3 * s["grade"] + 4 * noise[3]) * (step == 4), False

    targets = {
        "easy": lambda s, t: choose(0 * s["quiz"] + 1, 4),
        "matched": lambda s, t: choose((s["quiz"] + 1.5).round().clip(0, 3), 4),
        "ramp": lambda s, t: choose(0 * s["quiz"] + min(t, 3), 4, 0.2),
        "uniform": lambda s, t: choose(0 * s["quiz"], 4, 1.0),
        "motivated": lambda s, t: choose(1 + (s["motivation"] > 0), 4, 0.1),
    }
    logger = lambda s, t: weigh(0.3 + 0.3 * s["quiz"], 0.3 + 0.6 * s["quiz"], 0.8 * s["quiz"] - 0.3)  # noqa: E731
    return World(5, 2000, start, advance, logger, targets, observe=observe)


def build_rehabilitation() -> World:
    """Three months of therapy and a yes/no outcome. Strength is hidden, and a test measures it with noise."""

    def start(count, rng):
        s = sample_normals(rng, count, "_strength pain age") | {"_injury": rng.integers(0, 3, count)}
        return s | {"test": s["_strength"] + 0.5 * rng.normal(size=count)}

    def observe(s):
        pain = np.where(s["age"] < -1, np.nan, s["pain"])
        return s | {"pain": pain, "injury": np.array(["hip", "knee", "back"])[s["_injury"]]}

    def advance(s, a, step, rng):
        noise = rng.normal(size=(3, len(a)))
        s["_strength"] = (
            s["_strength"] + a * (0.3 - 0.2 * np.tanh(s["pain"])) - 0.1 * s["_injury"] + 0.2 * noise[0]
        )
        s["pain"] = 0.6 * s["pain"] + 0.4 * (a - 1) + 0.1 * s["age"] + 0.5 * noise[1]
        s["test"] = s["_strength"] + 0.5 * noise[2]
        return (rng.random(len(a)) < expit(2 * s["_strength"] - s["pain"] - 1)) * 1.0 * (step == 2), False

    targets = {
        "rest": lambda s, t: choose(0 * s["test"], 3),
        "moderate": lambda s, t: choose(0 * s["test"] + 1, 3),
        "weak_first": lambda s, t: choose(1 + (s["test"] < 0), 3),
        "taper": lambda s, t: choose(0 * s["test"] + 2 - t, 3, 0.1),
        "soft": lambda s, t: weigh(1 + 0 * s["age"], 1 - s["age"] - s["test"]),
    }
    logger = lambda s, t: weigh(0.3 * s["test"], 0.7 * s["test"] - 0.3 * s["age"])  # noqa: E731
    return World(3, 2000, start, advance, logger, targets, observe=observe)


def build_subscriptions() -> World:
    """Two years of discounted revenue, with churn, cut-off customers and no propensities."""

    def start(count, rng):
        return sample_normals(rng, count, "usage income complaints") | {"_plan": rng.integers(0, 3, count)}

    def advance(s, a, step, rng):
        noise = rng.normal(size=(2, len(a)))
        reward = (8 + 4 * s["_plan"]) * (1 - 0.3 * (a == 1)) - 1.5 * (a == 2) + s["usage"].clip(0)
        risk = (
            -2.8
            - 0.8 * s["usage"]
            + 0.5 * s["complaints"]
            - (a == 1) * (0.8 - 0.4 * s["income"])
            + 0.8 * (step == 11)
        )
        s["usage"] = 0.85 * s["usage"] + 0.15 * (a == 2) + 0.4 * noise[0]
        s["complaints"] = (0.7 - 0.4 * (a == 2)) * s["complaints"] + 0.6 * noise[1]
        return reward, rng.random(len(a)) < expit(risk)

    targets = {
        "nothing": lambda s, t: choose(0 * s["usage"], 3),
        "discount_idle": lambda s, t: choose(s["usage"] < -0.5, 3),
        "call_unhappy": lambda s, t: choose(2 * (s["complaints"] > 0), 3),
        "call_early": lambda s, t: choose(0 * s["usage"] + 2 * (t < 6), 3, 0.1),
        "soft": lambda s, t: weigh(-s["income"] - 1, s["complaints"]),
    }
    return World(
        *(
            24,
            1500,
            start,
            advance,
            lambda s, t: weigh(-0.7 - 0.6 * s["usage"], 0.5 * s["complaints"] - 0.7),
            targets,
        ),
        has_propensities=False,
        discount=0.97,
        cut_off_rate=0.02,
        observe=lambda s: s | {"plan": np.array(["basic", "plus", "family"])[s["_plan"]]},
    )


def build_inventory() -> World:
    """A hundred days of ordering, with a weekly cycle of demand."""

    def start(count, rng):
        return sample_normals(rng, count, "trend footfall") | {"stock": rng.integers(0, 10, count) * 1.0}

    def advance(s, a, step, rng):
        available = np.minimum(s["stock"] + 3 * a, 20)
        demand = rng.poisson(np.exp(1.2 + 0.3 * s["trend"] + 0.2 * s["footfall"] + 0.3 * (step % 7 > 4)))
        sold = np.minimum(available, demand)
        s["stock"], s["trend"] = available - sold, 0.9 * s["trend"] + 0.4 * rng.normal(size=len(a))
        return 2 * sold - 2.4 * a - 1.0 * (a > 0) - 0.15 * s["stock"], False

    def order_up_to(level, exploration=0.0):
        return lambda s, t: choose(((level + s["trend"] - s["stock"]) / 3).round().clip(0, 3), 4, exploration)

    targets = {
        "lean": order_up_to(4),
        "medium": order_up_to(7),
        "full": order_up_to(11, 0.1),
        "batch": lambda s, t: choose(3 * (s["stock"] < 3), 4),
        "steady": lambda s, t: choose(0 * s["stock"] + 1, 4, 0.2),
    }
    return World(100, 300, start, advance, order_up_to(6, 0.5), targets)


def build_delayed_drug() -> World:
    """A drug that acts two steps late, and accumulates unseen."""

    def start(count, rng):
        hidden = {name: np.zeros(count) for name in ("_gut", "_blood", "_tissue")}
        return sample_normals(rng, count, "pain weight sleep") | hidden

    def advance(s, a, step, rng):
        noise = rng.normal(size=(3, len(a)))
        s["pain"] = 0.75 * s["pain"] + 0.4 - s["_blood"] * (0.7 - 0.2 * np.tanh(s["weight"])) + 0.4 * noise[0]
        s["sleep"] = 0.5 * s["sleep"] - 0.3 * s["pain"] + 0.6 * noise[1]
        s["_tissue"], s["_blood"], s["_gut"] = 0.9 * s["_tissue"] + 0.3 * s["_blood"], s["_gut"], a * 1.0
        return -np.logaddexp(0, 1.5 * s["pain"]) + 0.2 * s["sleep"] - 0.5 * s["_tissue"] ** 2 + 0.3 * noise[
            2
        ], False

    targets = {
        "never": lambda s, t: choose(0 * s["pain"], 2, 0.1),
        "always": lambda s, t: choose(0 * s["pain"] + 1, 2, 0.1),
        "in_pain": lambda s, t: choose(s["pain"] > 0.5),
        "first_half": lambda s, t: choose(0 * s["pain"] + (t < 5)),
        "soft": lambda s, t: weigh(1.5 * s["pain"] - s["weight"]),
    }
    return World(10, 1500, start, advance, lambda s, t: weigh(0.7 * s["pain"] - 0.2), targets)


def build_insulin() -> World:
    """A continuous dose whose effect depends on the patient."""

    def advance(s, a, step, rng):
        noise = rng.normal(size=(3, len(a)))
        s["glucose"] = (
            0.8 * s["glucose"] + 0.4 * s["meal"] + 0.2 - a * 0.7 * expit(s["sensitivity"]) + 0.3 * noise[0]
        )
        s["meal"] = noise[1]
        return -np.sqrt(1 + s["glucose"] ** 2) - 0.5 * (s["glucose"] < -1) + 0.2 * noise[2], False

    targets = {
        "basal": lambda s, t: 0 * s["meal"] + 0.5,
        "bolus": lambda s, t: 0.5 + 0.6 * s["meal"],
        "feedback": lambda s, t: 0.4 + 0.8 * s["glucose"],
        "both": lambda s, t: 0.5 + 0.5 * s["glucose"] + 0.5 * s["meal"],
        "cautious": lambda s, t: (0.5 * s["glucose"]).clip(0),
    }
    start = lambda count, rng: sample_normals(rng, count, "glucose meal sensitivity")  # noqa: E731
    logger = lambda s, t: 0.4 + 0.4 * s["glucose"] + 0.2 * s["meal"]  # noqa: E731
    return World(15, 800, start, advance, logger, targets, action_std=0.7)


def build_icu_sepsis(path: str) -> World:
    """ICU-Sepsis (Choudhary et al. 2024) from its dynamics.npz, seen through its 47 features."""
    data = np.load(path)
    transitions, logger = data["tx_mat"][:713], data["expert_policy"][:713]
    targets = build_tabular_targets(transitions, logger, 714)
    return build_tabular(
        transitions, data["d_0"], data["state_cluster_centers"][:713], logger, targets, 714, 5000
    )


TUNING = {
    "oncology": build_oncology,
    "machines": build_machines,
    "notifications": build_notifications,
    "ward": build_ward,
    "heater": build_heater,
    "tutor": build_tutor,
}
REPORT = {
    "rehabilitation": build_rehabilitation,
    "subscriptions": build_subscriptions,
    "inventory": build_inventory,
    "delayed_drug": build_delayed_drug,
    "insulin": build_insulin,
}
