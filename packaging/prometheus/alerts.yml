# Prometheus alert rules for gpuleash's MetricsFile. They assume that `gpuleash health` runs every five minutes.
groups:
  - name: gpuleash
    rules:
      - alert: GpuleashGpuPinned
        expr: gpuleash_survivors > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: A process on {{ $labels.instance }} still has a GPU open after SIGKILL
          description: Run `gpuleash status` there, and look for Xid errors in dmesg. The node may need a reboot.

      - alert: GpuleashLeftoverHoldsGpu
        expr: gpuleash_leftover_holders > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: What a job left behind on {{ $labels.instance }} has had a GPU open for 30 minutes
          description: "`gpuleash status` there says whose it is, and why it stays. Mode=audit and Mode=warn end nothing."

      - alert: GpuleashDrainedNode
        expr: increase(gpuleash_drains_total[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: gpuleash drained {{ $labels.instance }}
          description: "`sinfo -R` names the pid, the job and the GPU. `gpuleash health` resumes the node once it is free."

      - alert: GpuleashHealthNotRunning
        expr: >-
          time() - gpuleash_last_health_timestamp_seconds > 900
          or (gpuleash_survivors unless gpuleash_last_health_timestamp_seconds)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: gpuleash health does not run on {{ $labels.instance }}
          description: Nothing schedules it, the settings file is bad, or Mode is off. Run `gpuleash doctor` there.

      - alert: GpuleashPluginNotLoaded
        expr: gpuleash_info{plugin="no", mode!="off"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Slurm on {{ $labels.instance }} does not load gpuleash's plugin
          description: Leftovers stay until their job ends. After a Slurm upgrade, rebuild it. `gpuleash doctor` says how.

      - alert: GpuleashCannotSee
        expr: gpuleash_unreadable_processes > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: gpuleash cannot read some processes on {{ $labels.instance }}
          description: They may hold a GPU. `gpuleash status` lists them, and `gpuleash doctor` checks root's capabilities.

      - alert: GpuleashUnownedHolders
        expr: gpuleash_unowned_holders > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: A user holds a GPU on {{ $labels.instance }} outside any job
          description: "`gpuleash status` says who. gpuleash spares such processes unless Unowned=reap."

      - alert: GpuleashLeakNotEnded
        expr: increase(gpuleash_leaks_total{outcome="would-end"}[1h]) > 0
        labels:
          severity: info
        annotations:
          summary: A job left processes on {{ $labels.instance }}, which is in audit mode
          description: "`gpuleash report` says what Mode=enforce would have ended."
