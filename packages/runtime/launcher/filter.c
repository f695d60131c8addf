#include "filter.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

// QEMU's own `-sandbox` then takes `execve` away. There is no `socket`: all that it talks to was opened for it.
static const unsigned short ALLOWED[] = {
    // Descriptors
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_lseek, SYS_fsync, SYS_fdatasync, SYS_ioctl, SYS_fcntl, SYS_close, SYS_close_range, SYS_dup,
    SYS_dup2, SYS_dup3, SYS_pipe2, SYS_eventfd2, SYS_signalfd4, SYS_fstat, SYS_fstatfs,
    // Waiting
    SYS_futex, SYS_poll, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_nanosleep,
    SYS_clock_nanosleep, SYS_sched_yield, SYS_restart_syscall,
    // Sockets
    SYS_listen, SYS_accept4, SYS_recvmsg, SYS_sendmsg, SYS_shutdown, SYS_getsockname, SYS_getpeername, SYS_getsockopt,
    // Paths
    SYS_access, SYS_faccessat, SYS_faccessat2, SYS_stat, SYS_lstat, SYS_newfstatat, SYS_statx, SYS_statfs,
    SYS_readlink, SYS_getcwd, SYS_getdents64,
    // Memory
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_membarrier,
    // Threads and signals
    SYS_arch_prctl, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_tgkill, SYS_exit, SYS_exit_group,
    // Itself and the time
    SYS_execve, SYS_prctl, SYS_seccomp, SYS_prlimit64, SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid,
    SYS_getegid, SYS_sched_getaffinity, SYS_uname, SYS_sysinfo, SYS_getrandom, SYS_clock_gettime, SYS_clock_getres,
    SYS_gettimeofday, SYS_time,
};
#define ALLOWED_COUNT (sizeof ALLOWED / sizeof *ALLOWED)

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(test, value, skipped) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, skipped)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define BY_ARGUMENT(call, index, test, value, then, otherwise) \
  UNLESS(BPF_JEQ, call, 4), LOAD(args[index]), UNLESS(test, value, 1), RETURN(then), RETURN(otherwise)

#define GIVE_ZERO (SECCOMP_RET_ERRNO | 0)
// The C library and QEMU both do without a call that the kernel seems to lack.
#define REFUSE (SECCOMP_RET_ERRNO | ENOSYS)

static const struct sock_filter SPECIAL[] = {
    LOAD(arch),
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0),
    RETURN(SECCOMP_RET_KILL_PROCESS),
    LOAD(nr),
    // QEMU insists on opening its memory file for writing, though it maps it privately. That is its only `open` with
    // these very flags, and it gets descriptor 0, which was opened for reading. So no write or mapping of its can
    // reach the page cache that the snapshot's sandboxes share.
    BY_ARGUMENT(SYS_openat, 2, BPF_JEQ, O_RDWR, GIVE_ZERO, SECCOMP_RET_ALLOW),
    // It also punches the pages that a guest reports free out of that file, and does not free them after an error.
    BY_ARGUMENT(SYS_fallocate, 0, BPF_JEQ, 0, GIVE_ZERO, SECCOMP_RET_ALLOW),
    // A thread cannot be given a user namespace, and without one it can make no other.
    BY_ARGUMENT(SYS_clone, 0, BPF_JSET, CLONE_THREAD, SECCOMP_RET_ALLOW, REFUSE),
};
#define SPECIAL_COUNT (sizeof SPECIAL / sizeof *SPECIAL)

int install_filter(void) {
  struct sock_filter rules[SPECIAL_COUNT + ALLOWED_COUNT + 2];
  unsigned short count = 0;
  for (size_t index = 0; index < SPECIAL_COUNT; index++) rules[count++] = SPECIAL[index];
  for (size_t index = 0; index < ALLOWED_COUNT; index++)
    rules[count++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ALLOWED[index], ALLOWED_COUNT - index, 0);
  rules[count++] = (struct sock_filter)RETURN(REFUSE);
  rules[count++] = (struct sock_filter)RETURN(SECCOMP_RET_ALLOW);
  return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){.len = count, .filter = rules});
}
