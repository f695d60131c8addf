# There is no GPU and no accessibility bus, and looking for them slows the start of every program.
export GDK_GL=disable NO_AT_BRIDGE=1
