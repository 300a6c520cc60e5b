package fake

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/verbs"
)

var modes = []Options{{}, {Deferred: true}, {IWARP: true}, {IWARP: true, Deferred: true}, {Unchecked: true}, {Unchecked: true, Deferred: true}}

// sleep outlasts the default time for an unanswered send.
func sleep() { time.Sleep(time.Second) }

func TestConnectionLifeCycle(t *testing.T) {
	for i, o := range modes {
		o.Inline = 8
		run(t, fmt.Sprint(i), o, func(r *fixture) {
			a, b := r.a, r.b
			r.connect()
			require.Equal(r, a.id.LocalAddr(), b.id.RemoteAddr())
			require.Equal(r, service, b.id.LocalAddr())
			a.receive(2)
			b.receive(1)
			text := []byte("ping")
			require.NoError(r, a.post(verbs.SendRequest{Data: text, Inline: true}))
			clear(text)
			b.expectMessage("ping")
			b.send("pong")
			a.expectMessage("pong")
			b.expectCompletions(verbs.StatusSuccess)
			require.Equal(r, map[int]int{0: 1}, a.host.Live().CQsByVector)

			require.NoError(r, b.id.Disconnect())
			a.expect(verbs.EventDisconnected, 0)
			a.expectCompletions()
			b.expectNoEvent()
			require.Equal(r, o.IWARP, a.id.Disconnect() != nil)
			a.expectCompletions(verbs.StatusFlushed)
			b.expect(verbs.EventDisconnected, 0)
			require.NoError(r, r.listener.Close())
			for _, e := range []*end{a, b} {
				e.drop()
				require.NoError(r, e.cm.Close())
				require.ErrorIs(r, second(e.cm.Next()), os.ErrClosed)
				require.Zero(r, e.host.Live())
			}
			require.Equal(r, Calls{PostSend: 1, PostRecv: 2, Poll: 3, Sent: 1, Inline: 1}, a.host.Calls())
			require.Empty(r, r.net.Violations())
		})
	}
}

func TestDataPath(t *testing.T) {
	run(t, "a write with immediate data waits for a receive", Options{}, func(r *fixture) {
		r.connectWith(verbs.ConnParams{RNRRetry: 7})
		window := must(r.b.pd.Register(r.b.mem, verbs.AccessRemoteWrite))
		w := r.a.message("abc")
		w.Op, w.RemoteAddr, w.RKey, w.Imm = verbs.OpWriteImm, window.Addr()+2, window.RKey(), 9
		require.NoError(r, r.a.post(probe, w))
		sleep()
		r.a.expectCompletions()
		require.NoError(r, r.b.qp.PostRecv([]verbs.RecvRequest{{ID: 5}}))
		require.Equal(r, verbs.Completion{ID: 5, Len: 3, Imm: 9, HasImm: true}, r.b.expectCompletions(verbs.StatusSuccess)[0])
		require.Equal(r, "abc", string(r.b.mem[2:5]))
		r.a.expectCompletions(verbs.StatusSuccess)

		require.NoError(r, r.a.post(w))
		require.NoError(r, r.b.qp.Close())
		sleep()
		r.a.expectCompletions(verbs.StatusRetryExceeded)
		require.Empty(r, r.net.Violations())
	})
	run(t, "arming is one-shot and ignores what is queued", Options{}, func(r *fixture) {
		r.connect()
		r.b.receive(3)
		events := &r.b.channel.(*channel).events
		r.a.send("x")
		require.NoError(r, r.b.cq.Arm())
		require.Zero(r, events.n)
		r.a.send("x")
		r.a.send("x")
		require.EqualValues(r, 7, must(r.b.channel.Next()))
		require.Zero(r, events.n)
	})
	for o, want := range map[Options][]verbs.Status{{}: {verbs.StatusFlushed, verbs.StatusFlushed}, {WithholdFlush: true}: nil, {PurgeOnClose: true}: nil} {
		run(t, "unsignalled sends are flushed", o, func(r *fixture) {
			r.connect()
			r.a.host.LinkDown()
			require.NoError(r, r.a.post(probe, probe))
			require.NoError(r, r.a.id.Disconnect())
			require.NoError(r, r.a.qp.Close())
			r.a.expectCompletions(want...)
		})
	}
	run(t, "a completed iWARP send can be lost", Options{IWARP: true, Deferred: true}, func(r *fixture) {
		r.connect()
		r.b.receive(1)
		q := r.a.qp.(*qp)
		q.senderRunning = true // the test takes the sending goroutine's steps
		r.a.send("x")
		require.True(r, q.step())
		r.a.expectCompletions(verbs.StatusSuccess)
		require.NoError(r, r.a.id.Disconnect())
		q.runSender()
		r.b.expectCompletions()
	})
	run(t, "locked memory", Options{}, func(r *fixture) {
		r.connect()
		r.a.host.SetMaxPinned(r.a.host.Live().Pinned)
		require.ErrorIs(r, second(r.a.pd.Register(r.a.mem, verbs.AccessLocal)), syscall.ENOMEM)
		require.NoError(r, r.a.mr.Close())
		must(r.a.pd.Register(r.a.mem, verbs.AccessLocal))
	})
}

func TestFaults(t *testing.T) {
	for _, o := range []Options{{}, {Deferred: true}, {Deferred: true, IWARP: true}} {
		run(t, "link down", o, func(r *fixture) {
			r.connect()
			r.b.receive(2)
			r.b.host.LinkDown()
			r.a.send("late")
			r.b.expectCompletions()
			r.b.host.LinkUp()
			r.b.expectMessage("late")
			sleep()
			r.a.expectCompletions(verbs.StatusSuccess)

			r.a.host.SetTiming(Timing{Send: time.Minute})
			r.b.host.LinkDown()
			require.NoError(r, r.a.post(probe, probe))
			time.Sleep(time.Minute - 1)
			r.a.expectCompletions()
			time.Sleep(time.Nanosecond)
			r.a.expectCompletions(verbs.StatusRetryExceeded, verbs.StatusFlushed)
		})
	}
	run(t, "stop", Options{}, func(r *fixture) {
		r.connect()
		r.b.receive(1)
		r.b.host.Stop()
		r.a.send("x")
		r.a.expectCompletions(verbs.StatusSuccess)
		require.NoError(r, r.b.cq.Arm())
		r.b.expectCompletions()
		r.a.drop()
		woke := make(chan error, 2)
		go func() { woke <- second(r.b.channel.Next()) }()
		go func() { woke <- second(r.b.cm.Next()) }()
		synctest.Wait()
		require.Empty(r, woke)
		r.b.host.Continue()
		require.NoError(r, <-woke)
		require.NoError(r, <-woke)
		r.b.expectMessage("x")
	})
	run(t, "kill", Options{}, func(r *fixture) {
		r.connect()
		r.b.host.Kill()
		r.a.expect(verbs.EventDisconnected, 0)
		r.a.dial(service, "")
		r.a.expect(verbs.EventRejected, 8)
		require.ErrorIs(r, second(r.b.cm.NewID()), syscall.ESRCH)
		r.b.drop()
		require.Empty(r, r.net.Violations())
	})
	run(t, "device removal", Options{}, func(r *fixture) {
		r.connect()
		old := r.b.id.Device()
		r.b.host.RemoveDevice("fake0")
		require.Equal(r, r.b.id, r.b.expect(verbs.EventDeviceRemoval, 0).ID)
		r.b.expectAsync(verbs.AsyncDeviceFatal, 0)
		require.ErrorIs(r, second(r.b.watcher.Next()), syscall.EIO)
		require.ErrorIs(r, second(r.b.channel.Next()), syscall.EIO)
		require.ErrorIs(r, r.b.post(probe), syscall.EIO)
		require.ErrorIs(r, second(r.b.host.Open()), verbs.ErrNoDevice)
		r.a.expect(verbs.EventDisconnected, 0)
		r.b.drop()
		r.b.host.RestoreDevice("fake0")
		r.connect()
		require.NotSame(r, old, r.b.id.Device())
		require.Empty(r, r.net.Violations())
	})
	run(t, "descriptors", Options{}, func(r *fixture) {
		r.a.host.FailOpen(syscall.EMFILE)
		require.ErrorIs(r, second(r.a.host.Open()), syscall.EMFILE)
		require.ErrorIs(r, second(r.a.cm.NewID()), syscall.EMFILE)
		r.a.host.FailOpen(nil)
		r.connect()
	})
}

// Both ends send at once, in real time, and sleep on their channels between polls.
func TestEchoLosesNoWakeUp(t *testing.T) {
	const rounds = 2000
	for _, o := range []Options{{Inline: 1}, {Inline: 1, Deferred: true}, {Inline: 1, Unchecked: true}} {
		r := newFixture(t, o)
		r.connectWith(verbs.ConnParams{RNRRetry: 7})
		r.a.qp.(*qp).rnrRetryForever = true
		var wg sync.WaitGroup
		for _, e := range []*end{r.a, r.b} {
			wg.Go(func() {
				into := make([]verbs.Completion, 1)
				for i := range rounds {
					must(0, e.post(verbs.SendRequest{Data: []byte{byte(i)}, Inline: true, Signal: true}))
					must(0, e.qp.PostRecv([]verbs.RecvRequest{{Data: e.mem, LKey: e.mr.LKey()}}))
					for got := 0; got < 2; {
						must(0, e.cq.Arm())
						if must(e.cq.Poll(into)) == 0 {
							must(e.channel.Next())
							continue
						}
						assert.Equal(t, verbs.StatusSuccess, into[0].Status)
						got++
					}
					assert.Equal(t, byte(i), e.mem[0])
				}
			})
		}
		wg.Wait()
		require.Empty(t, r.net.Violations())
	}
}

// message returns a function that carries one 96-byte message, signalled one time in four.
func message(tb testing.TB, o Options, inline bool) func() {
	o.Inline = 96
	r := newFixture(tb, o)
	r.connect()
	recv := []verbs.RecvRequest{{Data: r.b.mem[:96], LKey: r.b.mr.LKey()}}
	send := []verbs.SendRequest{{Data: r.a.mem[:96], LKey: r.a.mr.LKey(), Inline: inline}}
	into := make([]verbs.Completion, 1)
	await := func(e *end) {
		for must(e.cq.Poll(into)) == 0 {
			runtime.Gosched()
		}
		if into[0].Status != verbs.StatusSuccess {
			tb.Fatalf("status %d", into[0].Status)
		}
	}
	return func() {
		send[0].ID++
		send[0].Signal = send[0].ID%depth == 0
		must(0, r.b.qp.PostRecv(recv))
		must(0, r.a.qp.PostSend(send))
		await(r.b)
		if send[0].Signal {
			await(r.a)
		}
	}
}

func TestSteadyDataPathDoesNotAllocate(t *testing.T) {
	for _, o := range modes {
		for _, inline := range []bool{false, true} {
			one := message(t, o, inline)
			require.Zero(t, testing.AllocsPerRun(50, func() {
				for range depth {
					one()
				}
			}), "%+v, inline %t", o, inline)
		}
	}
}

func BenchmarkMessage(b *testing.B) {
	for _, unchecked := range []bool{true, false} {
		b.Run(fmt.Sprint("unchecked=", unchecked), func(b *testing.B) {
			one := message(b, Options{Unchecked: unchecked}, true)
			b.ReportAllocs()
			for b.Loop() {
				one()
			}
		})
	}
}
