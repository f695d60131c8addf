../build/varve-launch: $(wildcard *.c *.h) Makefile
	mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra $(WERROR) -static -s -o $@.new $(wildcard *.c)
	mv $@.new $@
