"""One way to print a figure beside its target."""


def against(what, value, most, detail="", unit="x"):
    verdict = "met" if value <= most else "MISSED"
    print(
        f"{what}: {value:.2f}{unit} (target {most}{unit} or less: {verdict}). {detail}", flush=True
    )


def percentile(values, share):
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]
