// Package shm carries a byte stream between two programs on one host, through
// rings in a sealed memfd. The two meet on an abstract Unix socket, which then
// carries wake-ups and shows the peer's death. docs/shared-memory.md has the
// wire format and the guards.
package shm

import "errors"

// ErrMemoryShort is DialQuickly's error when the connection is better off on TCP.
var ErrMemoryShort = errors.New("unread bytes have taken the memory that this process allows for buffers")

// ErrNoListener is Dial's error when the address is another host's, or when no
// listener of this wire version is there.
var ErrNoListener = errors.New("no shared-memory listener at that address")
