package agent

import (
	"context"
	"errors"
	"io"
	"log"
	"net/rpc"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

const (
	// variable makes a process an agent. Its value is stdio, or a mailbox's folder.
	variable = "SDP_TEST_AGENT"
	stdio    = "stdio"
)

var server = rpc.NewServer()

// Main returns at once unless this process was started as an agent. In that case
// it serves commands, and never returns.
func Main() {
	switch channel := os.Getenv(variable); {
	case channel == "":
	case channel == stdio:
		server.ServeConn(pipes{os.Stdin, os.Stdout})
		syscall.Exit(0)
	case !testkit.InGuest():
		log.Fatal("agent: an agent with a mailbox may be told to delete devices, so it runs only in a guest")
	default:
		server.ServeConn(newMailbox(context.Background(), channel, commandFiles, replyFiles))
		log.Fatal("agent: the mailbox failed")
	}
}

type pipes struct {
	io.Reader
	io.WriteCloser
}

// None is the argument or the result of a command that has none.
type None = struct{}

// A Command is something that an agent can do, given an A, with an R as its
// result. An agent runs each call in a goroutine of its own.
type Command[A, R any] struct{ name string }

// Define adds a command. Call it in the declaration of a package-level variable,
// so that it runs in the agent too. Package rpc needs A, and the fields of A and
// R, to be exported.
func Define[A, R any](name string, run func(A) (R, error)) Command[A, R] {
	if err := server.RegisterName(name, handler[A, R](run)); err != nil {
		panic(err)
	}
	return Command[A, R]{name}
}

// DefineAction is Define for a command without a result.
func DefineAction[A any](name string, run func(A) error) Command[A, None] {
	return Define(name, func(argument A) (None, error) { return None{}, run(argument) })
}

// A Span is when a command ran, by the agent's clock.
type Span struct{ Start, End time.Time }

// Took returns the length of the span.
func (s Span) Took() time.Duration { return s.End.Sub(s.Start) }

// A Reply is how a command ended. It describes the error, since an error value
// cannot be sent to another process.
type Reply[R any] struct {
	Span
	Value        R
	Err          string // empty after success
	Errno        syscall.Errno
	EOF, Timeout bool
}

type handler[A, R any] func(A) (R, error)

func (h handler[A, R]) Run(argument A, reply *Reply[R]) error {
	reply.Start = time.Now()
	value, err := h(argument)
	reply.End, reply.Value = time.Now(), value
	if err != nil {
		reply.Err, reply.EOF, reply.Timeout = err.Error(), err == io.EOF, os.IsTimeout(err)
		reply.Errno, _ = errors.AsType[syscall.Errno](err)
	}
	return nil
}

// An ID names one of an agent's listeners, connections or programs.
type ID int

// Latest is the zero ID, which stands for the newest of its kind.
const Latest ID = 0

// A table holds the things of one kind that commands refer to.
type table[T any] struct {
	mu    sync.Mutex
	items []T
}

func (t *table[T]) add(item T) ID {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.items = append(t.items, item)
	return ID(len(t.items))
}

func (t *table[T]) get(id ID) T {
	t.mu.Lock()
	defer t.mu.Unlock()
	if id == Latest {
		id = ID(len(t.items))
	}
	return t.items[id-1]
}
