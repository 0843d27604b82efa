# For `promtool test rules`. Each case lists every alert that fires, so one that should not is caught too.
rule_files: [../../packaging/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy node that ends leaks
    interval: 1m
    input_series:
      - {series: 'gpuleash_survivors{instance="a"}', values: 0x20 1x4 0x100}
      - {series: 'gpuleash_leftover_holders{instance="a"}', values: 0x10 126x10 0x5 4x20 0x75}
      - {series: 'gpuleash_drains_total{instance="a"}', values: 3x60 0x60}
      - {series: 'gpuleash_unowned_holders{instance="a"}', values: 1x30 0x90}
      - {series: 'gpuleash_unreadable_processes{instance="a"}', values: 1x10 0x110}
      - {series: 'gpuleash_leaks_total{instance="a",outcome="ended"}', values: 0+1x120}
      - {series: 'gpuleash_leaks_total{instance="a",outcome="would-end"}', values: 7x120}
      - {series: 'gpuleash_last_health_timestamp_seconds{instance="a"}', values: 0+60x120}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 2h, exp_samples: []}

  - name: a survivor drains the node and later dies
    interval: 1m
    input_series:
      - {series: 'gpuleash_survivors{instance="a"}', values: 0x4 1x40 0x20}
      - {series: 'gpuleash_drains_total{instance="a"}', values: 0x4 1x60}
      - {series: 'gpuleash_last_health_timestamp_seconds{instance="a"}', values: 0+60x65}
    promql_expr_test:
      - expr: &firing sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="GpuleashDrainedNode",instance="a"}', value: 1}
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="GpuleashGpuPinned",instance="a"}', value: 1}
      - {expr: *firing, eval_time: 50m, exp_samples: []}
    alert_rule_test:
      - alertname: GpuleashGpuPinned
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: A process on a still has a GPU open after SIGKILL
              description: Run `gpuleash status` there, and look for Xid errors in dmesg. The node may need a reboot.

  - name: a leak stands for hours after an audit logged it, and then goes
    interval: 1m
    input_series:
      - {series: 'gpuleash_leftover_holders{instance="a"}', values: 0x4 5x240 0x20}
      - {series: 'gpuleash_leaks_total{instance="a",outcome="would-end"}', values: 0x4 1x260}
    promql_expr_test:
      - expr: *firing
        eval_time: 4h
        exp_samples:
          - {labels: '{alertname="GpuleashLeftoverHoldsGpu",instance="a"}', value: 1}
      - {expr: *firing, eval_time: 250m, exp_samples: []}

  - name: health has stopped on one node and never ran on another
    interval: 1m
    input_series:
      - {series: 'gpuleash_survivors{instance="stopped"}', values: 0x60}
      - {series: 'gpuleash_last_health_timestamp_seconds{instance="stopped"}', values: 0x60}
      - {series: 'gpuleash_survivors{instance="never"}', values: 0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="GpuleashHealthNotRunning",instance="stopped"}', value: 1}
          - {labels: '{alertname="GpuleashHealthNotRunning",instance="never"}', value: 1}

  - name: things that gpuleash does not end
    interval: 1m
    input_series:
      - {series: 'gpuleash_unreadable_processes{instance="a"}', values: 2x70}
      - {series: 'gpuleash_unowned_holders{instance="b"}', values: 1x70}
      - {series: 'gpuleash_leaks_total{instance="c",outcome="would-end"}', values: 0x30 1x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 25m, exp_samples: []}
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="GpuleashCannotSee",instance="a"}', value: 1}
          - {labels: '{alertname="GpuleashUnownedHolders",instance="b"}', value: 1}
          - {labels: '{alertname="GpuleashLeakNotEnded",instance="c"}', value: 1}

  - name: Slurm is upgraded and stops loading the plugin
    interval: 1m
    input_series:
      - {series: 'gpuleash_info{instance="a",mode="enforce",plugin="no"}', values: 1x30}
      - {series: 'gpuleash_info{instance="b",mode="enforce",plugin="yes"}', values: 1x30}
      - {series: 'gpuleash_info{instance="c",mode="off",plugin="no"}', values: 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuleashPluginNotLoaded",instance="a"}', value: 1}
