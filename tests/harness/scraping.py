from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """One reading of /metrics. Call it to sum the samples with a name and some labels."""

    def __init__(self, client):
        families = text_string_to_metric_families(client.get("/metrics").text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        matching = [
            s for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        ]
        assert matching, f"no sample {name} {labels}"
        return sum(sample.value for sample in matching)
