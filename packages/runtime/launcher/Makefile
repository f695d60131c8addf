../build/varve-launch: launch.c Makefile
	mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 -Wall -Wextra -Werror -static -s -o $@.new $<
	mv $@.new $@
