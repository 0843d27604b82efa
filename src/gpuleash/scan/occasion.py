"""From the hook that is running to the facts that the rule goes by. The rule itself never looks at a hook."""

from __future__ import annotations

from gpuleash.model import Hook, Occasion, Snapshot


def seen_by(hook: Hook, snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot, with this hook and with all that its call proves or asks."""
    modes = ("enforce", "warn", "audit") if hook.force else ("enforce",)
    occasion = Occasion(
        time=hook.time, node=hook.node, cluster=hook.cluster, job=hook.job, step=hook.step,
        step_has_ended=hook.closes_step,
        failed_tasks=hook.tasks if hook.closes_tasks else frozenset(),
        came_late=hook.came_late,
        seconds_to_drain=hook.limit if hook.after_sigkill else None,
        takes_dead_ranks=hook.takes_dead_ranks,
        needs_the_controller=hook.needs_the_controller,
        user=hook.only_uid, request=hook.request, only_job=hook.only_job, only_step=hook.only_step,
        only_looks=not hook.ends,
        signals_under=modes if hook.ends and not hook.dry_run else (),
    )  # fmt: skip
    return snapshot.but(hook=hook, occasion=occasion)
