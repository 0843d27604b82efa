from gpuleash.report import metrics

for _ in range(100):
    metrics.update("/run/m.prom", [{"event": "drain"}], {})
