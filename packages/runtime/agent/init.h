#pragma once

// If the kernel's command line asks for the image's own init, returns in a child and leaves PID 1 waiting to become it.
void init_make_way(void);

// For a new child of the agent, which must not inherit its shelter from the OOM killer.
void init_leave_shelter(void);
