package fake

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/verbs"
)

var probe = verbs.SendRequest{Op: verbs.OpWrite}

func second[T any](_ T, err error) error { return err }

func (r *fixture) expectViolation(rule string) {
	r.Helper()
	require.Len(r, r.net.Violations(), 1)
	require.ErrorContains(r, r.net.Violations()[0], rule)
}

// Each case starts connected, and its last call is the first to break a rule.
var refusals = []struct {
	rule string
	o    Options
	do   func(a, b *end) error
}{
	{"send queue overflow", Options{}, func(a, _ *end) error {
		require.NoError(a.tb, a.post(probe, probe, probe, verbs.SendRequest{Op: verbs.OpWrite, Signal: true}))
		a.expectCompletions(verbs.StatusSuccess)
		require.NoError(a.tb, a.post(probe, probe, probe, verbs.SendRequest{Op: verbs.OpWrite, Signal: true}))
		return a.post(probe)
	}},
	{"receive queue overflow", Options{}, func(a, b *end) error {
		b.receive(depth)
		a.send("never polled")
		return b.qp.PostRecv(make([]verbs.RecvRequest, 1))
	}},
	{"smaller than its 10 attached slots", Options{}, func(a, _ *end) error {
		i := must(a.cm.NewID())
		require.NoError(a.tb, i.Bind(at("127.0.0.2:0"), false))
		return second(i.NewQP(a.pd, a.cq, verbs.QPConfig{SendDepth: 1, RecvDepth: 1}))
	}},
	{"overran", Options{}, func(a, _ *end) error {
		for range 3 {
			a.receive(depth)
			_ = a.id.Disconnect()
			require.NoError(a.tb, a.qp.Close())
			a.qp = must(a.id.NewQP(a.pd, a.cq, verbs.QPConfig{SendDepth: depth, RecvDepth: depth}))
		}
		a.expectAsync(verbs.AsyncCQError, 7)
		return second(a.cq.Poll(nil))
	}},
	{"acceptor sent first", Options{IWARP: true}, func(_, b *end) error { return b.post(probe) }},
	{"no OpWriteImm", Options{IWARP: true}, func(a, _ *end) error { return a.post(verbs.SendRequest{Op: verbs.OpWriteImm}) }},
	{"unknown opcode", Options{}, func(a, _ *end) error { return a.post(verbs.SendRequest{Op: 9}) }},
	{"PostSend after our own Disconnect", Options{}, func(a, _ *end) error {
		require.NoError(a.tb, a.id.Disconnect())
		return a.post(probe)
	}},
	{"PostRecv after an error completion", Options{}, func(a, _ *end) error {
		a.host.LinkDown()
		require.NoError(a.tb, a.post(probe))
		sleep()
		a.receive(1) // nobody can know yet
		a.expectCompletions(verbs.StatusRetryExceeded, verbs.StatusFlushed)
		return a.qp.PostRecv(make([]verbs.RecvRequest, 1))
	}},
	{"before the connection is made", Options{}, func(a, _ *end) error { a.resolve(service); return a.post(probe) }},
	{"49 inline bytes", Options{Inline: 48}, func(a, _ *end) error {
		return a.post(verbs.SendRequest{Data: make([]byte, 49), Inline: true})
	}},
	{"names no MR", Options{}, func(a, _ *end) error { return a.post(verbs.SendRequest{Data: a.mem, LKey: a.mr.RKey()}) }},
	{"names no MR", Options{}, func(a, _ *end) error {
		require.NoError(a.tb, a.mr.Close())
		must(a.pd.Register(a.mem, verbs.AccessLocal))
		return a.post(a.message("stale"))
	}},
	{"another PD", Options{}, func(a, _ *end) error {
		a.mr = must(must(a.id.Device().NewPD()).Register(a.mem, verbs.AccessLocal))
		return a.post(a.message("x"))
	}},
	{"outside the MR", Options{}, func(a, _ *end) error {
		key := must(a.pd.Register(a.mem[:8], verbs.AccessLocal)).LKey()
		return a.qp.PostRecv([]verbs.RecvRequest{{Data: a.mem[1:9], LKey: key}})
	}},
	{"was modified", Options{}, func(a, b *end) error {
		b.receive(1)
		a.send("x")
		a.mem[0]++
		return second(a.cq.Poll(make([]verbs.Completion, 1)))
	}},
	{"was modified", Options{}, func(a, b *end) error {
		b.receive(1)
		a.send("x")
		a.mem[0]++
		return a.qp.Close()
	}},
	{"1 requests posted", Options{}, func(a, b *end) error {
		b.receive(1)
		err := b.mr.Close()
		a.send("x")
		b.expectCompletions(verbs.StatusLocalProtection)
		require.Zero(a.tb, b.mem[64])
		return err
	}},
	{"1 requests posted", Options{}, func(a, b *end) error { b.receive(1); a.send("x"); return a.mr.Close() }},
	{"id closed before its QP", Options{}, func(a, _ *end) error { return a.id.Close() }},
	{"CQ closed before", Options{}, func(a, _ *end) error { return a.cq.Close() }},
	{"PD closed before", Options{}, func(a, _ *end) error { return a.pd.Close() }},
	{"channel closed before", Options{}, func(a, _ *end) error { return a.channel.Close() }},
	{"manager closed before", Options{}, func(a, _ *end) error { return a.cm.Close() }},
	{"last id on fake0 closed before 3", Options{}, func(a, _ *end) error { must(0, a.qp.Close()); return a.id.Close() }},
	{"after its last id", Options{}, func(a, _ *end) error { a.drop(); return second(a.id.Device().NewPD()) }},
	{"QP.PostSend after Close", Options{}, func(a, _ *end) error { a.drop(); return a.post(probe) }},
	{"QP.Close after Close", Options{}, func(a, _ *end) error { a.drop(); return a.qp.Close() }},
	{"CQ.Arm after Close", Options{}, func(a, _ *end) error { a.drop(); return a.cq.Arm() }},
	{"QP.PostRecv is concurrent", Options{}, func(a, _ *end) error {
		must(0, a.qp.(*qp).enter("a call in progress"))
		return a.qp.PostRecv(nil)
	}},
	{"CQ.Poll is concurrent", Options{}, func(a, _ *end) error {
		must(0, a.cq.(*cq).enter("a call in progress"))
		return second(a.cq.Poll(nil))
	}},
	{"second watcher", Options{}, func(a, _ *end) error { return second(a.id.Device().Watch()) }},
	{"vector 2 of 2", Options{Vectors: 2}, func(a, _ *end) error { return second(a.channel.NewCQ(1, 2, 1)) }},
	{"Connect on an id that is established", Options{}, func(a, _ *end) error { return a.id.Connect(verbs.ConnParams{}) }},
	{"SetTOS after", Options{}, func(a, _ *end) error { return a.id.SetTOS(4) }},
	{"Connect with 57 bytes", Options{}, func(a, _ *end) error {
		a.resolve(service)
		return a.id.Connect(verbs.ConnParams{PrivateData: make([]byte, 57)})
	}},
	{"Accept with 197 bytes", Options{}, func(a, b *end) error {
		a.dial(service, "")
		return b.takeRequest().ID.Accept(verbs.ConnParams{PrivateData: make([]byte, 197)})
	}},
	{"Reject with 149 bytes", Options{}, func(a, b *end) error {
		a.dial(service, "")
		return b.takeRequest().ID.Reject(make([]byte, 149))
	}},
}

func TestRefusals(t *testing.T) {
	for _, c := range refusals {
		run(t, c.rule, c.o, func(r *fixture) {
			r.connect()
			require.ErrorContains(r, c.do(r.a, r.b), c.rule)
			r.expectViolation(c.rule)
		})
	}
}

func TestMessagesThatTheReceiverRefuses(t *testing.T) {
	for _, o := range []Options{{}, {Deferred: true}} {
		run(t, "no receive", o, func(r *fixture) {
			r.connect()
			r.a.send("x")
			r.a.expectCompletions(verbs.StatusRNRRetryExceeded)
			r.expectViolation("no posted receive")
		})
		run(t, "too long", o, func(r *fixture) {
			r.connect()
			r.b.receive(2)
			r.a.send("seventeen bytes..")
			r.a.expectCompletions(verbs.StatusRemoteInvalid)
			require.Greater(r, r.b.expectCompletions(verbs.StatusLocalLength, verbs.StatusFlushed)[0].Len, uint32(1<<20), "scrambled")
			r.expectViolation("longer than its receive")
			require.Empty(r, r.b.host.Violations())
		})
	}
	run(t, "iWARP never waits", Options{IWARP: true, Deferred: true}, func(r *fixture) {
		r.connectWith(verbs.ConnParams{RNRRetry: 7})
		r.a.send("x")
		r.a.expectCompletions(verbs.StatusSuccess)
		r.a.expectAsync(verbs.AsyncQPFatal, 7)
		r.b.expectAsync(verbs.AsyncQPFatal, 7)
		r.expectViolation("no posted receive")
	})
	for name, target := range map[string]func(b *end) (uint64, uint32){
		"local MR": func(b *end) (uint64, uint32) { return b.mr.Addr(), b.mr.RKey() },
		"other PD": func(b *end) (uint64, uint32) {
			return b.mr.Addr(), must(must(b.id.Device().NewPD()).Register(b.mem, verbs.AccessRemoteWrite)).RKey()
		},
		"past the end": func(b *end) (uint64, uint32) {
			return b.mr.Addr() + 7, must(b.pd.Register(b.mem[:8], verbs.AccessRemoteWrite)).RKey()
		},
		"lkey": func(b *end) (uint64, uint32) {
			return b.mr.Addr(), must(b.pd.Register(b.mem, verbs.AccessRemoteWrite)).LKey()
		},
	} {
		run(t, name, Options{}, func(r *fixture) {
			r.connect()
			r.b.receive(1)
			w := r.a.message("xy")
			w.Op = verbs.OpWrite
			w.RemoteAddr, w.RKey = target(r.b)
			require.NoError(r, r.a.post(w))
			r.a.expectCompletions(verbs.StatusRemoteAccess)
			r.b.expectCompletions(verbs.StatusFlushed)
			r.b.expectAsync(verbs.AsyncQPAccessError, 7)
			require.Equal(r, make([]byte, 16), r.b.mem[:16])
			r.expectViolation("outside the RemoteWrite MRs")
		})
	}
}
