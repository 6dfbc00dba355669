/* Preloaded, it caps socket buffers as net.core.rmem_max and wmem_max do on a stock kernel.
 * Those settings hold for the whole machine, so the lab leaves them alone. */
#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int fd, int level, int name, const void *value, socklen_t length) {
    static const int cap = 212992;
    if (level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF) && *(const int *)value > cap)
        value = &cap;
    return syscall(SYS_setsockopt, fd, level, name, value, length);
}
