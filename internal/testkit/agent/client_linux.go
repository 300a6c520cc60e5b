package agent

import (
	"net/rpc"
	"testing"
	"time"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// replyTimeout is longer than any wait inside a command, so that the test reports
// the error of that wait if there is one.
const replyTimeout = 2 * testkit.Timeout

// A Client is a test's connection to one agent.
type Client struct{ rpc *rpc.Client }

// A Target is a *Client, or a type that embeds one.
type Target interface{ client() *Client }

func (c *Client) client() *Client { return c }

var ping = DefineAction("Ping", func(None) error { return nil })

// AwaitReady waits until the agent answers or its connection ends. It has no
// timeout, because a guest's first boot includes installing a kernel.
func (c *Client) AwaitReady() error { return (<-ping.Start(c, None{}).call.Done).Error }

// Call runs the command, and ends the test unless it succeeds.
func (c Command[A, R]) Call(t testing.TB, to Target, argument A) R {
	t.Helper()
	return c.Start(to, argument).Wait(t).Value
}

// Start sends the command, and does not wait for its reply.
func (c Command[A, R]) Start(to Target, argument A) Pending[R] {
	return Pending[R]{to.client().rpc.Go(c.name+".Run", argument, new(Reply[R]), nil)}
}

// A Pending is a command that has been sent. Its reply can be taken only once.
type Pending[R any] struct{ call *rpc.Call }

// Done reports whether the reply is there to be taken.
func (p Pending[R]) Done() bool { return len(p.call.Done) > 0 }

// Wait is Reply for a command that must succeed.
func (p Pending[R]) Wait(t testing.TB) Reply[R] {
	t.Helper()
	reply := p.Reply(t)
	if reply.Err != "" {
		t.Fatalf("the agent's %s(%+v) failed: %s", p.call.ServiceMethod, p.call.Args, reply.Err)
	}
	return reply
}

// Reply waits for the reply, which may be of a failure. It ends the test if none comes.
func (p Pending[R]) Reply(t testing.TB) Reply[R] {
	t.Helper()
	reply, err := p.await(t)
	if err != nil {
		t.Fatalf("the agent did not answer %s(%+v): %v", p.call.ServiceMethod, p.call.Args, err)
	}
	return reply
}

// await returns an error if the connection to the agent ended before the reply.
func (p Pending[R]) await(t testing.TB) (Reply[R], error) {
	t.Helper()
	select {
	case <-p.call.Done:
	case <-time.After(replyTimeout):
		t.Fatalf("the agent's %s(%+v) is still running after %v", p.call.ServiceMethod, p.call.Args, replyTimeout)
	}
	return *p.call.Reply.(*Reply[R]), p.call.Error
}
