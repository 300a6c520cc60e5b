//go:build linux && cgo

package verbs

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestADetachedChannelIsPolled(t *testing.T) {
	m, client, server := pair(t)
	fd := must(client.channel.Detach())(t)
	_, err := client.channel.Next(make([]uint64, 1))
	require.ErrorIs(t, err, os.ErrClosed)
	require.Zero(t, must(client.channel.Poll())(t))

	id := resolve(t, m, server.LocalAddr())
	cq := own(client.channel.NewCQ(2, 0, 10))(t)
	qp := own(id.NewQP(client.pd, cq, QPConfig{SendDepth: 1, RecvDepth: 1}))(t)
	require.NoError(t, cq.Arm())
	require.NoError(t, qp.PostRecv(make([]RecvRequest, 1)))
	_ = id.Disconnect() // there is no peer to tell, but it flushes the receive
	testkit.Eventually(t, "a readable descriptor", func() bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return n == 1
	})
	require.Equal(t, uint64(10), must(client.channel.Poll())(t))
	require.Zero(t, must(client.channel.Poll())(t))

	require.NoError(t, client.channel.Close())
	_, err = client.channel.Poll()
	require.ErrorIs(t, err, os.ErrClosed)
}

// detachedPair returns an end whose channel is detached, and a function that sends it a message.
func detachedPair(t *testing.T) (to *end, send func()) {
	_, from, to := pair(t)
	must(to.channel.Detach())(t)
	return to, func() {
		require.NoError(t, to.qp.PostRecv(make([]RecvRequest, 1)))
		require.NoError(t, from.qp.PostSend(make([]SendRequest, 1)))
	}
}

// startWait returns a function that returns the results of a Wait.
func startWait(t *testing.T, c *Channel) func() (uint64, error) {
	var tag uint64
	done := make(chan error, 1)
	go func() {
		var err error
		tag, err = c.Wait()
		done <- err
	}()
	return func() (uint64, error) {
		select {
		case err := <-done:
			return tag, err
		case <-time.After(testkit.Timeout):
			require.FailNow(t, "Wait has not returned")
			return 0, nil
		}
	}
}

// awaitSleep returns once the kernel has put the thread that is in Wait to sleep.
func awaitSleep(t *testing.T, c *Channel) {
	testkit.Eventually(t, "Wait to sleep", func() bool {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/status", c.detached.thread.Load()))
		return strings.Contains(string(status), "(sleeping)")
	})
}

func TestWaitTakesTheEventOfPollOrArm(t *testing.T) {
	e, send := detachedPair(t)
	done := make([]Completion, 2)
	for range 3 {
		n, armed, err := e.cq.PollOrArm(done)
		require.NoError(t, err)
		require.True(t, n == 0 && armed)
		result := startWait(t, e.channel)
		awaitSleep(t, e.channel)
		require.Zero(t, must(e.channel.Poll())(t), "Poll must not block beside Wait")
		send()
		require.Equal(t, e.cq.tag, must(result())(t))

		n, armed, err = e.cq.PollOrArm(done)
		require.NoError(t, err)
		require.True(t, n == 1 && !armed)
	}
}

func TestInterruptEndsWaitWheneverItComes(t *testing.T) {
	e, _ := detachedPair(t)
	e.channel.Interrupt()
	require.Zero(t, must(startWait(t, e.channel)())(t))

	result := startWait(t, e.channel)
	awaitSleep(t, e.channel)
	e.channel.Interrupt()
	require.Zero(t, must(result())(t))

	for delay := range time.Duration(300) {
		result := startWait(t, e.channel)
		for start := time.Now(); time.Since(start) < delay*time.Microsecond; {
		}
		e.channel.Interrupt()
		require.Zero(t, must(result())(t))
	}
}

func TestCloseEndsWait(t *testing.T) {
	e, _ := detachedPair(t)
	result := startWait(t, e.channel)
	awaitSleep(t, e.channel)
	e.close(t)
	require.Zero(t, must(result())(t))
	_, err := e.channel.Wait()
	require.ErrorIs(t, err, os.ErrClosed)
}

func TestWaitRefusesIfItCouldNotBeInterrupted(t *testing.T) {
	e, _ := detachedPair(t)
	signal.Ignore(unix.SIGURG)
	defer func() { // Reset would leave it ignored.
		c := make(chan os.Signal, 1)
		signal.Notify(c, unix.SIGURG)
		signal.Stop(c)
	}()
	_, err := startWait(t, e.channel)()
	require.ErrorIs(t, err, errors.ErrUnsupported)
}
