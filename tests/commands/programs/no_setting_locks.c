#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
int main(int argc, char **argv) {
    struct sock_filter rules[] = {
        LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_prlimit64, 0, 5),
        LOAD(args[1]), BPF_JUMP(BPF_JMP | BPF_JEQ, RLIMIT_LOCKS, 0, 3),
        LOAD(args[2]), BPF_JUMP(BPF_JMP | BPF_JEQ, 0, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){8, rules}) || execvp(argv[1], argv + 1);
}
