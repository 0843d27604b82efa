/* The SPANK entry points. Every callback succeeds: housekeeping must never fail a launch. */
#include "gpuleash.h"

#include <strings.h>

SPANK_PLUGIN(gpuleash, 1)

static bool keep_until_job_ends;

static int parse_option(int value, const char *argument, int remote)
{
	(void)value;
	if (argument && (!strcasecmp(argument, "job") || !strcasecmp(argument, "step"))) {
		keep_until_job_ends = !strcasecmp(argument, "job");
		return 0;
	}
	if (remote)
		return 0;
	slurm_error("gpuleash: --gpuleash takes job or step");
	return -1;
}

static struct spank_option option = {
	.name = "gpuleash",
	.arginfo = "job|step",
	.usage = "job: let GPU processes that a step leaves behind live until the job ends",
	.has_arg = 1,
	.cb = parse_option,
};

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	spank_context_t context = spank_context();

	(void)argc, (void)argv;
	if (context == S_CTX_LOCAL || context == S_CTX_ALLOCATOR || context == S_CTX_REMOTE)
		spank_option_register(spank, &option);
	return 0;
}

static bool asks_for_job(const char *value)
{
	return keep_until_job_ends || (value && !strcasecmp(value, "job"));
}

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	char value[8] = "";

	/* Options reach later steps only through the environment, which `srun --jobid` and `env -i` lose.
	 * This reaches the Prolog on every node, as SPANK_GPULEASH. */
	if (spank_context() == S_CTX_ALLOCATOR && asks_for_job(getenv("GPULEASH")))
		spank_job_control_setenv(spank, "GPULEASH", "job", 1);
	if (spank_context() != S_CTX_REMOTE)
		return 0;
	if (spank_getenv(spank, "GPULEASH", value, sizeof(value)) != ESPANK_SUCCESS)
		value[0] = '\0';
	for (int i = 0; i < argc; i++) {
		if (!strncmp(argv[i], "hooks=/", 7)) {
			step_begin(spank, argv[i] + 6, asks_for_job(value));
			break;
		}
	}
	return 0;
}

int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	step_mark_task(spank);
	return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	step_start_task(spank);
	return 0;
}

int slurm_spank_task_exit(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	step_task_exited(spank);
	return 0;
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
	(void)spank, (void)argc, (void)argv;
	step_finish();
	return 0;
}
