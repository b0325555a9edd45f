"""One way to print a figure beside its target."""


def against(what, value, target, detail="", unit="x", *, or_more=False):
    met, side = (value >= target, "more") if or_more else (value <= target, "less")
    verdict = f"target {target}{unit} or {side}: {'met' if met else 'MISSED'}"
    print(f"{what}: {value:.2f}{unit} ({verdict}). {detail}", flush=True)


def percentile(values, share):
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]
