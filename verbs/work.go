package verbs

// Opcode says what a send request does.
type Opcode uint8

// The operations that a queue pair can post.
const (
	OpSend     Opcode = iota // fills the peer's next posted receive
	OpWrite                  // writes to the peer's memory, unseen by its software
	OpWriteImm               // the same, and uses up a receive, which reports Imm
)

// A SendRequest is one piece of work for a send queue.
type SendRequest struct {
	ID uint64 // comes back in the completion
	// Data must be registered under LKey and stay untouched until its completion,
	// or a later one, has been polled. If Inline is set, it may be any memory, and
	// may be reused as soon as PostSend returns.
	Data       []byte
	LKey       uint32
	Op         Opcode
	Signal     bool // ask for a completion even on success
	Inline     bool
	RemoteAddr uint64 // for the writes
	RKey       uint32 // for the writes
	Imm        uint32 // for OpWriteImm, in host byte order
}

// A RecvRequest is one buffer for a receive queue.
type RecvRequest struct {
	ID   uint64 // comes back in the completion
	Data []byte // registered under LKey; may be empty
	LKey uint32
}

// A Completion reports the end of one request. Unless Status is StatusSuccess, only
// ID and Status mean anything.
type Completion struct {
	ID     uint64
	Status Status
	Len    uint32 // bytes received, or written by the peer's OpWriteImm
	Imm    uint32 // in host byte order
	HasImm bool
}

// Status is the outcome of a request, as in enum ibv_wc_status.
type Status uint32

// The outcomes that callers tell apart. Others are possible.
const (
	StatusSuccess          Status = 0
	StatusLocalLength      Status = 1
	StatusLocalProtection  Status = 4
	StatusFlushed          Status = 5
	StatusRemoteInvalid    Status = 9
	StatusRemoteAccess     Status = 10
	StatusRemoteOperation  Status = 11
	StatusRetryExceeded    Status = 12
	StatusRNRRetryExceeded Status = 13
)
