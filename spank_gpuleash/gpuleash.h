/* The shim's shared state. It marks tasks, keeps records and starts the hooks. Python decides and kills. */
#ifndef GPULEASH_H
#define GPULEASH_H

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include <slurm/spank.h>

#define STATE_DIR "/run/gpuleash"

/* A mark is 11 bits of tag, 36 random bits for the step and 16 for the task. model.py reads the same. */
#define MARK_TAG 0x67cULL
#define MARK_RANDOM_BITS 36
#define MARK_TASK_BITS 16

/* Slurm copies slurmstepd's errors to the user's stderr, where the node's troubles do not belong. */
#define note_failure(phase, action) slurm_verbose("gpuleash: %s: cannot %s: %s", phase, action, strerror(errno))

#define MOST_FAILURES 1024
#define LONGEST_WAIT_MS 7000 /* After a step: an idle holder goes at 5 s. The sweep then goes on alone. */

enum reap_at { AT_STEP, AT_JOB, AT_RANK, AT_PARENT };
extern const char *const REAP_AT_WORDS[];

/* Times are milliseconds of CLOCK_BOOTTIME, the clock of /proc/PID/stat. */
struct step {
	uint64_t id; /* A mark without its task bits. */
	uint32_t job, number, tasks;
	uid_t uid;
	pid_t stepd, session;
	unsigned long long stepd_start;
	char node[128], socket[128], space[80];
	char gpus[512];      /* Slurm's indexes, or "?" if they are unknown. */
	char partition[128]; /* Empty if it is unknown. */
	char user[256], array[32];
	char output[PATH_MAX]; /* The file that a batch script has as its stderr. */
	int64_t born, ended;
	enum reap_at asked; /* By its user. AT_STEP leaves it to the site. */
	bool keep;        /* Its leftovers belong to the job. */
	int64_t signals[NSIG]; /* When the shim first saw that Slurm had sent each. */
	int failed;
	struct failure {
		int task, status;
		int64_t time;
		bool unswept;
	} failures[MOST_FAILURES];
};

/* What the Prolog made of the settings, for this job. All is false or 0 where it has left no record. */
struct settings {
	bool off, audits;
	bool watches; /* ReapAt is rank or parent. */
	bool tied;    /* The tasks get a death signal. */
	int wait_ms;  /* GraceSeconds and KillWaitSeconds together. */
};

/* What slurm.conf says. */
struct slurm_setup {
	enum { BY_LINUXPROC, BY_CGROUP, BY_OTHER } tracking;
	int kill_wait_ms, unkillable_ms;
};

/* What the kernel had handed out when the step began. */
struct births {
	long last_pid;
	unsigned long long forks;
};

/* All that the shim knows in this slurmstepd. Once the watch has started, change it only with the watch's lock. */
struct shim {
	bool active; /* The step has a record and a watch. It stays false outside slurmstepd. */
	struct step step;
	struct settings settings;
	struct slurm_setup slurm;
	struct births births;
	char prolog[PATH_MAX], epilog[PATH_MAX];
	bool wants_watcher;    /* It is started once a task is seen to reach a GPU. */
	bool keep_is_futile;   /* The user has yet to be told that GPULEASH=job cannot work here. */
	int earlier_sweep;     /* The hook that its tasks wait for, or -1. */
	int64_t earlier_sweep_deadline;
	int64_t time_limit;    /* When the job reaches it, or 0 if that is unknown. */
};
extern struct shim shim;

/* step_begin.c: before the tasks are forked. */
void step_begin(spank_t spank, const char *hook_dir, enum reap_at asked);

/* task.c: inside each task, before its exec. */
uint64_t mark_of(int task);
void task_mark(spank_t spank);
void task_start(spank_t spank);

/* step_running.c: what the watch does while the tasks run. */
bool step_watch(void);

/* step_end.c: when a task exits, and when the last has. */
void step_task_exited(spank_t spank);
void step_finish(void);

/* watcher.c: the hook that runs beside a step. */
bool watcher_is_wanted(enum reap_at asked);
bool task_can_reach_a_gpu(void);
void watch_adopted_ranks(void);

/* cgroup.c: what the shim starts costs the job nothing. */
void leave_job_cgroups(void);
void give_up_oom_shield(void);

/* describe.c: what Slurm says of the step and of itself. */
bool describe_step(spank_t spank, struct step *step);
struct slurm_setup describe_slurm(void);

/* time_limit.c: when the job's time is up. */
int64_t time_limit_from(int64_t unix_time);
int64_t time_limit_by_controller(uint32_t job, int64_t deadline);

/* node.c: small facts from /proc and from slurmstepd. */
int64_t now_ms(void);
ssize_t read_text(const char *path, char *text, size_t size);
unsigned long long start_time_of(pid_t pid);
bool describe_space(char *space, size_t size);
void find_step_socket(struct step *step);
void close_fds_from(int first);
pid_t fork_unseen(void);

/* record.c: files under STATE_DIR. */
bool record_write(const struct step *step);
void record_remove(const struct step *step);
bool may_have_to_wait(const struct step *step);
bool job_has_other_records(const struct step *step);
bool recorded_of_job(const struct step *step, const char *key, char *value, size_t size);
struct settings recorded_settings(const struct step *step);
bool first_to_tell(uint32_t job);

/* births.c: the proof that a short step left nothing. */
void births_note(struct births *births);
bool births_lack_mark(const struct births *births, uint64_t mark, int ignored_bits);

/* hook.c: starting Python. */
int hook_start(const char *script, const char *hook, const struct step *step, const char *tasks, int wait_ms,
	       int lines);
void hook_wait(int done, int64_t deadline);
bool wait_readable(int fd, int64_t deadline);

/* canary.c: the children that show what Slurm sends the tasks. */
bool canaries_start(void);
int canary_fd(void);
uint64_t canary_signals(void);
bool canaries_saw_slurm(void);
void canaries_stop(void);

/* watch.c: the thread that watches the canary, and listens to the tasks and to the hooks. */
struct note {
	enum { NOTE_STARTED, NOTE_REACHES_GPU, NOTE_TERMINAL, NOTE_OUTPUT, NOTE_TIME_LIMIT, NOTE_FAILURE } kind;
	char text[PIPE_BUF - sizeof(int)];
};
struct watch_events {
	void (*signalled)(int signal);
	void (*killed)(void);
	void (*noted)(const struct note *note);
	int (*sweep_failures)(void); /* Returns what hook_start does. */
};
bool watch_start(const struct watch_events *events, bool with_canary);
int watch_lines_fd(void);
void watch_send(const struct note *note);
void watch_lock(void);
void watch_unlock(void);
void watch_step_ended(void);
void watch_stop(void);

#endif
