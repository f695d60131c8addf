#pragma once

// Confines this process, and the QEMU that it becomes, to the system calls that QEMU needs. Gives 0, or -1 and errno.
int install_filter(void);
