/* A libnvidia-ml.so.1 for the real Python binding to load. Files under /run/nvml steer it: see nvml.py. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define GPUS 4
#define MIB (1ULL << 20)
#define INSTANCE 0x100 /* In a handle: the MIG instance of that GPU. */

enum { SUCCESS, NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE, VERSION_MISMATCH = 25 };

struct memory {
	unsigned version;
	unsigned long long total, reserved, free, used;
};

struct process {
	unsigned pid;
	unsigned long long memory;
	unsigned gpu_instance, compute_instance;
};

static long knob(const char *name, long handle, long otherwise)
{
	char path[64];
	FILE *file;
	long value;

	snprintf(path, sizeof(path), handle ? "/run/nvml/%s%ld" : "/run/nvml/%s", name, (handle & 0xff) - 1);
	if (!(file = fopen(path, "r")))
		return otherwise;
	if (fscanf(file, "%ld", &value) != 1)
		value = otherwise;
	fclose(file);
	return value;
}

/* Memory is in use for as long as a holder's flock lasts. */
static unsigned long long held(long handle)
{
	char path[32];
	int fd, pinned;

	snprintf(path, sizeof(path), "/dev/nvidia%ld", (handle & 0xff) - 1);
	fd = open(path, O_RDONLY);
	pinned = flock(fd, LOCK_EX | LOCK_NB);
	close(fd);
	return pinned ? knob("held", handle, 4096) * MIB : 0;
}

static void maybe_hang(const char *name)
{
	while (knob(name, 0, 0))
		sleep(1);
}

int nvmlInitWithFlags(unsigned flags)
{
	(void)flags;
	open("/dev/nvidiactl", O_RDWR); /* The real one is a holder too. */
	if (knob("opens_uvm", 0, 0))
		open("/dev/nvidia-uvm", O_RDWR);
	maybe_hang("hang");
	if (knob("crash", 0, 0))
		__builtin_trap();
	return knob("error", 0, SUCCESS);
}

int nvmlShutdown(void) { return SUCCESS; }

const char *nvmlErrorString(int code) { return code ? "an error of the double" : "Success"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "0.0-double") < 0; }

int nvmlDeviceGetCount_v2(unsigned *count)
{
	*count = GPUS;
	return SUCCESS;
}

/* The indexes run against the minors. A handle is the minor plus one. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle)
{
	*handle = GPUS - index;
	return knob("error", *handle, SUCCESS);
}

int nvmlDeviceGetMinorNumber(long handle, unsigned *minor)
{
	*minor = handle - 1;
	return SUCCESS;
}

int nvmlDeviceGetUUID(long handle, char *text, unsigned size)
{
	return snprintf(text, size, "GPU-00000000-0000-0000-0000-%012ld", handle - 1) < 0;
}

int nvmlDeviceGetName(long handle, char *text, unsigned size) { return snprintf(text, size, "Stand-in") < 0 || !handle; }

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending)
{
	*current = *pending = knob("mig", handle, 0);
	return *current ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count)
{
	*count = knob("mig", handle, 0) ? 7 : 0;
	return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned slot, long *instance)
{
	*instance = handle | INSTANCE;
	return slot == 2 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetNumaNodeId(long handle, unsigned *node)
{
	*node = 1;
	return knob("numa", handle, 0) ? SUCCESS : NOT_SUPPORTED;
}

static int is_mig_parent(long handle) { return knob("mig", handle, 0) && !(handle & INSTANCE); }

/* There is no first version of this call here, so a caller that uses it fails. */
int nvmlDeviceGetMemoryInfo_v2(long handle, struct memory *memory)
{
	static long readings[GPUS + 1];
	unsigned long long used = held(handle);

	if (memory->version != 0x02000028)
		return VERSION_MISMATCH;
	if (is_mig_parent(handle))
		return NO_PERMISSION;
	if (!used) {
		maybe_hang("hang_when_free");
		if (readings[handle & 0xff]++ < knob("slow", handle, 0))
			used = knob("held", handle, 4096) * MIB;
	}
	memory->total = 81920 * MIB;
	memory->reserved = 900 * MIB;
	memory->used = used + (8 + knob("stuck", handle, 0)) * MIB;
	memory->free = memory->total - memory->reserved - memory->used;
	return knob("memory_error", handle, SUCCESS);
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *list)
{
	unsigned room = *count, pid = knob("blames", handle, 0);

	if (is_mig_parent(handle))
		return NO_PERMISSION;
	if (!(*count = pid && held(handle)))
		return SUCCESS;
	if (!room)
		return INSUFFICIENT_SIZE;
	list[0] = (struct process){pid, knob("sizeless", 0, 0) ? ~0ULL : held(handle), ~0U, ~0U};
	return SUCCESS;
}

/* The list of MPS clients is missing, as on an old driver. */
int nvmlDeviceGetGraphicsRunningProcesses_v3(long handle, unsigned *count, struct process *list)
{
	(void)handle, (void)list;
	*count = 0;
	return SUCCESS;
}
