// Package devicemodel says how RDMA devices behave, for tests that have none. The fake
// device plays these profiles, and package verbs is tested against them. "sdpctl doctor"
// takes its estimates from them.
//
// The facts are from Linux 6.12 and rdma-core 65 (at 691953d8), unless a comment gives
// another version. Each comment names the function or the constant. Only Soft-RoCE's
// profile has been compared with a running device.
package devicemodel

import "syscall"

// A Profile is one kind of device, with its drivers. A limit of 0 is one that only
// the firmware knows.
type Profile struct {
	Name   string
	Vendor uint32 // as ibv_query_device gives it
	IWARP  bool

	QPDepth, CQSize int

	// MaxInline is the most bytes that a post carries inline.
	MaxInline int
	// Refusal is the errno that a request for a queue pair with more than MaxInline
	// leaves behind. It may be 0. It does not apply if GrantsAny is set.
	Refusal syscall.Errno
	// GrantsAny says that such a request succeeds, and that only the post goes wrong.
	GrantsAny bool
	// round turns the size asked for into the size granted. Nil leaves it as it is.
	round func(request int) int
	// Inline is the size that package verbs ends up with. Its tests hold it to this.
	Inline int

	// PostAfterError is the errno of a post to a queue pair in the error state.
	// With 0 the request is taken, and flushed.
	PostAfterError syscall.Errno
	// PurgeOnClose says that destroying a queue pair drops its completions.
	PurgeOnClose bool

	// A queue pair pins QPBuffers separate buffers, each of at least one page of the
	// host. If there are any, a completion queue pins one too. With none, the queues
	// are the kernel's memory.
	QPBuffers int
	PageSize  int
}

// CreateQP answers a request for a queue pair with that much inline data.
func (p Profile) CreateQP(request int) (grant int, errno syscall.Errno, ok bool) {
	switch {
	case request > p.MaxInline && !p.GrantsAny:
		return 0, p.Refusal, false
	case p.round != nil:
		return p.round(request), 0, true
	}
	return request, 0, true
}

// Named returns the profile of that name. It panics if there is none.
func Named(name string) Profile {
	for _, p := range All() {
		if p.Name == name {
			return p
		}
	}
	panic("devicemodel: no profile is called " + name)
}
