/* What Slurm says of the step and of itself. */
#include "gpuleash.h"

#include <dlfcn.h>
#include <sys/random.h>

#include <slurm/slurm.h>

/* Slurm loads a plugin only into the release whose headers built it, so slurm_conf has the layout compiled in. */
struct slurm_setup describe_slurm(void)
{
	const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
	struct slurm_setup setup = {.tracking = BY_LINUXPROC, .unkillable_ms = 60000};

	if (!conf)
		return setup;
	setup.kill_wait_ms = conf->kill_wait * 1000;
	if (conf->unkillable_timeout)
		setup.unkillable_ms = conf->unkillable_timeout * 1000;
	if (conf->proctrack_type && !strstr(conf->proctrack_type, "linuxproc"))
		setup.tracking = strstr(conf->proctrack_type, "cgroup") ? BY_CGROUP : BY_OTHER;
	return setup;
}

/* The job's environment is its user's text, and must not add lines to a record. */
static bool copy_variable(spank_t spank, const char *name, char *value, size_t size)
{
	bool copied = spank_getenv(spank, name, value, size) == ESPANK_SUCCESS && !strchr(value, '\n');

	if (!copied)
		value[0] = '\0';
	return copied;
}

static bool has_variable(spank_t spank, const char *name)
{
	char value[2];

	return spank_getenv(spank, name, value, sizeof(value)) != ESPANK_ENV_NOEXIST;
}

/* slurmstepd sets or removes the variable of the step's own kind, and SLURM_GPUS_ON_NODE with it. The other is
 * inherited, perhaps from another node. A step of mpirun's has all the job's GPUs, and they are in SLURM_STEP_GPUS. */
static void find_gpus(spank_t spank, struct step *step)
{
	bool whole_job = step->number == SLURM_BATCH_SCRIPT || step->number == SLURM_INTERACTIVE_STEP;
	const char *own = whole_job ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS";

	if (!copy_variable(spank, own, step->gpus, sizeof(step->gpus)) && has_variable(spank, "SLURM_GPUS_ON_NODE"))
		strcpy(step->gpus, "?");
}

/* The Prolog has the partition from the job's credential. srun has it from the user's environment or from the
 * controller, which can give all that the job was submitted to, as in "a,b". */
static void find_partition(spank_t spank, struct step *step)
{
	if (recorded_of_job(step, "partition", step->partition, sizeof(step->partition)))
		return;
	copy_variable(spank, "SLURM_JOB_PARTITION", step->partition, sizeof(step->partition));
	if (strchr(step->partition, ','))
		step->partition[0] = '\0';
}

static void find_array(spank_t spank, struct step *step)
{
	uint32_t array, index;

	if (!spank_get_item(spank, S_JOB_ARRAY_ID, &array) && !spank_get_item(spank, S_JOB_ARRAY_TASK_ID, &index) &&
	    index != NO_VAL)
		snprintf(step->array, sizeof(step->array), "%u_%u", array, index);
}

/* Returns whether Slurm and /proc said all that a record needs. */
bool describe_step(spank_t spank, struct step *step)
{
	uint64_t random;

	if (spank_get_item(spank, S_JOB_ID, &step->job) || spank_get_item(spank, S_JOB_STEPID, &step->number) ||
	    spank_get_item(spank, S_JOB_UID, &step->uid) ||
	    spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &step->tasks))
		return false;
	if (getrandom(&random, sizeof(random), GRND_NONBLOCK) != sizeof(random))
		return false;
	step->id = MARK_TAG << MARK_RANDOM_BITS | random >> (64 - MARK_RANDOM_BITS);
	step->stepd = getpid();
	step->stepd_start = start_time_of(step->stepd);
	step->session = getsid(0);
	step->born = now_ms();
	if (!step->stepd_start || !describe_space(step->space, sizeof(step->space)))
		return false;
	find_step_socket(step);
	find_gpus(spank, step);
	find_partition(spank, step);
	find_array(spank, step);
	copy_variable(spank, "SLURM_JOB_USER", step->user, sizeof(step->user));
	return true;
}
