package twohosts

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

// mailboxVariable makes the test binary an agent, and names its folder.
const mailboxVariable = "SDP_TEST_MAILBOX"

func TestMain(m *testing.M) {
	if folder := os.Getenv(mailboxVariable); folder != "" {
		fmt.Fprintln(os.Stderr, "agent:", serve(folder))
		os.Exit(1)
	}
	goleak.VerifyTestMain(m)
}

// serve takes orders until the process is ended, or says why it can't.
func serve(folder string) error {
	if os.Getenv("SDP_TEST_GUEST") != "1" {
		return errors.New("agents delete devices, so they run only in a guest")
	}
	server := rpc.NewServer()
	if err := server.Register(new(Agent)); err != nil {
		return err
	}
	server.ServeConn(newMailbox(context.Background(), folder, "order", "reply"))
	return errors.New("the mailbox failed")
}

// An Agent is a process in a guest. Its methods are the orders that it takes,
// and package rpc needs them and their types to be exported.
type Agent struct {
	children  table[*exec.Cmd]
	listeners table[*acceptor]
	conns     table[*stream]
}

// A table numbers the things that orders refer to.
type table[T any] struct {
	mu    sync.Mutex
	items []T
}

func (t *table[T]) add(item T) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.items = append(t.items, item)
	return len(t.items) - 1
}

func (t *table[T]) get(id int) T {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.items[id]
}

// A Span is when something happened, by its guest's clock.
type Span struct{ Start, End time.Time }

func since(start time.Time) Span { return Span{start, time.Now()} }

func (s Span) took() time.Duration { return s.End.Sub(s.Start) }

type Identity struct {
	UID     int
	Memlock uint64
}

func (*Agent) Identify(_ struct{}, id *Identity) error {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	*id = Identity{os.Geteuid(), limit.Cur}
	return err
}

type Output struct {
	Span
	Stdout []byte
}

// Run runs a program to its end.
func (*Agent) Run(args []string, out *Output) error {
	var stderr bytes.Buffer
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stderr = &stderr
	start := time.Now()
	stdout, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("%q: %w: %s", args, err, &stderr)
	}
	*out = Output{since(start), stdout}
	return nil
}

// Spawn starts a program.
func (a *Agent) Spawn(args []string, child *int) error {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	*child = a.children.add(cmd)
	return cmd.Start()
}

type SignalOrder struct {
	Child  int
	Signal syscall.Signal
}

func (a *Agent) Signal(order SignalOrder, _ *struct{}) error {
	return a.children.get(order.Child).Process.Signal(order.Signal)
}

// Wait returns how a child ended.
func (a *Agent) Wait(child int, status *syscall.WaitStatus) error {
	state, err := a.children.get(child).Process.Wait()
	if err == nil {
		*status = state.Sys().(syscall.WaitStatus)
	}
	return err
}

// Exit never replies.
func (*Agent) Exit(struct{}, *struct{}) error {
	os.Exit(0)
	return nil
}
