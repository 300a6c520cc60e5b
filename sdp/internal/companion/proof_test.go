package companion

import (
	"errors"
	"fmt"
	"hash/maphash"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fifo is a short queue that can be part of a map key.
type fifo[T comparable] struct {
	items [8]T
	n     uint8
}

func (q *fifo[T]) push(v T) {
	q.items[q.n] = v
	q.n++
}

func (q *fifo[T]) pop() T {
	v := q.items[0]
	copy(q.items[:], q.items[1:])
	q.n--
	q.items[len(q.items)-1] = *new(T)
	return v
}

// search visits every state that next leads to from start, and returns how many there are. next
// returns no state for a final one. A failure names the steps that led to it.
func search[State comparable](t *testing.T, start State, next func(s State, yield func(step string, s State)) error) int {
	type visit struct {
		state State
		steps *trail
	}
	// Only hashes are kept. Among a million states, two have the same with a chance of 1 in 10^7.
	seed := maphash.MakeSeed()
	seen := map[uint64]bool{maphash.Comparable(seed, start): true}
	for todo := []visit{{state: start}}; len(todo) > 0; {
		v := todo[len(todo)-1]
		todo = todo[:len(todo)-1]
		err := next(v.state, func(step string, to State) {
			if hash := maphash.Comparable(seed, to); !seen[hash] {
				seen[hash], todo = true, append(todo, visit{to, &trail{v.steps, step}})
			}
		})
		if err != nil {
			t.Fatalf("%v, after: %v\n%+v", err, v.steps, v.state)
		}
	}
	return len(seen)
}

type trail struct {
	before *trail
	step   string
}

func (t *trail) String() string {
	if t == nil {
		return ""
	}
	return t.before.String() + t.step + "; "
}

// A proofWorld is a dialler, a listener, and the two connections between them.
type proofWorld struct {
	dialler              diallerState
	listener             listenerState
	toListener, toDialer fifo[event]
	broken               bool // the channel loses everything from now on

	// These describe the TCP connection.
	made, arrived                      bool
	hasProof, hasConfirmation, hasData bool // on their way, or there
	wasReset, serverSpoke              bool
	faults                             int
}

// A proofCase is where TCP leads, and what kind of listener is there.
type proofCase struct {
	vouched   bool
	elsewhere bool // to another server, or under another address
	maxFaults int
}

func (c proofCase) stepDialler(w proofWorld, e event) proofWorld {
	was := w.dialler
	var reply event
	if w.dialler, reply = w.dialler.step(e, c.vouched); reply != 0 && !w.broken {
		w.toListener.push(reply)
	}
	if w.dialler != was {
		w.hasProof = w.hasProof || w.dialler == writing
		w.hasConfirmation = w.dialler == proved && !c.vouched
		w.wasReset = w.dialler == spoiled || w.dialler == proved && c.vouched
	}
	return w
}

func (c proofCase) stepListener(w proofWorld, e event) proofWorld {
	var reply event
	if w.listener, reply = w.listener.step(e, c.vouched); reply != 0 && !w.broken {
		w.toDialer.push(reply)
	}
	return w
}

// next offers all that can happen. A fault is a timeout, a broken channel, a lack of room or a taken
// port. The one timeout that it leaves out is the listener's while a dialler may yet write the proof,
// which holdTimeout rules out.
func (c proofCase) next(w proofWorld, yield func(string, proofWorld)) (moved bool) {
	try := func(step string, possible bool, to func(w proofWorld) proofWorld) {
		if possible {
			yield(step, to(w))
			moved = true
		}
	}
	fault := func(step string, possible bool, to func(w proofWorld) proofWorld) {
		if possible && w.faults < c.maxFaults {
			next := to(w)
			next.faults++
			yield(step, next)
		}
	}
	dialler := func(e event) func(proofWorld) proofWorld {
		return func(w proofWorld) proofWorld { return c.stepDialler(w, e) }
	}
	listener := func(e event) func(proofWorld) proofWorld {
		return func(w proofWorld) proofWorld { return c.stepListener(w, e) }
	}
	diallerWaits := w.dialler == announced || w.dialler == connected || w.dialler == writing
	listenerReads := w.listener <= expecting || w.listener == holding

	try("a port is chosen", w.dialler == choosing, dialler(portChosen))
	fault("the port is taken", w.dialler == connecting, dialler(portChosen))
	fault("the TCP dial fails", w.dialler == connecting, dialler(timedOut))
	try("TCP connects", w.dialler == connecting, func(w proofWorld) proofWorld {
		w.made = true
		return c.stepDialler(w, tcpConnected)
	})
	try("the dialler hears", diallerWaits && w.toDialer.n > 0, func(w proofWorld) proofWorld {
		e := w.toDialer.pop()
		if e == msgHeld && w.serverSpoke {
			e = serverSpoke
		}
		return c.stepDialler(w, e)
	})
	fault("the dialler times out", diallerWaits, dialler(timedOut))
	try("the dialler finds silence", diallerWaits && w.toDialer.n == 0 && (w.broken || w.listener >= verified), dialler(timedOut))
	try("the client speaks", w.dialler == declined && w.made && !w.hasData, func(w proofWorld) proofWorld {
		w.hasData = true
		return w
	})

	try("TCP arrives", w.made && !w.arrived && !c.elsewhere, func(w proofWorld) proofWorld {
		w.arrived = true
		return w
	})
	try("the server speaks", w.made && !w.serverSpoke && (c.elsewhere || w.arrived && w.listener == released), func(w proofWorld) proofWorld {
		w.serverSpoke = true
		return w
	})
	fault("the channel breaks", !w.broken, func(w proofWorld) proofWorld {
		w.broken, w.toDialer, w.toListener = true, fifo[event]{}, fifo[event]{}
		return w
	})

	try("the listener hears", listenerReads && w.toListener.n > 0, func(w proofWorld) proofWorld {
		return c.stepListener(w, w.toListener.pop())
	})
	fault("the listener has no room", w.listener <= expecting && w.toListener.items[0] == msgExpect, func(w proofWorld) proofWorld {
		w.toListener.pop()
		return c.stepListener(w, noRoom)
	})
	if w.broken && listenerReads {
		try("the listener finds the channel broken", c.stepListener(w, channelBroke) != w, listener(channelBroke))
	}
	try("the listener finds it", w.listener == looking && w.arrived, listener(tcpArrived))
	try("the listener finds nothing", w.listener == looking && c.elsewhere, listener(tcpAbsent))
	fault("the listener runs out of room", w.listener == looking, listener(noRoom))
	fault("the listener gives up looking", w.listener == looking && !w.arrived, listener(tcpAbsent))
	fault("the listener times out", w.listener <= expecting || w.listener == answered, listener(timedOut))
	try("the hold ends", w.listener == holding && w.dialler >= proved && !w.hasProof && !w.wasReset && w.broken, listener(timedOut))
	try("the proof is seen", w.listener == holding && w.hasProof, listener(rightProof))
	try("the client's bytes are seen", w.listener == holding && w.hasData, listener(otherBytes))
	try("the reset is seen", w.wasReset && (w.listener == holding && !w.hasProof || w.listener == answered), listener(tcpReset))
	try("the confirmation is seen", w.listener == answered && w.hasConfirmation, listener(confirmed))
	return moved
}

func (c proofCase) check(w proofWorld, final bool) error {
	switch {
	case w.hasProof && (c.elsewhere || w.listener == released):
		return errors.New("a program can read the proof")
	case w.hasProof && w.dialler == declined:
		return errors.New("the dialler uses a stream that has the proof in it")
	case w.dialler == proved && c.elsewhere:
		return errors.New("the dialler has reached a program that TCP does not")
	case w.listener == verified && w.dialler != proved:
		return errors.New("the server has a connection that the client does not")
	case w.listener == discarded && w.dialler == declined && w.made:
		return errors.New("the client's TCP connection was reset")
	case !final:
		return nil
	case w.dialler < proved || w.listener < verified:
		return errors.New("an end is stuck")
	case w.faults == 0 && !c.elsewhere && w.listener != verified:
		return errors.New("the proof failed for no reason")
	}
	return nil
}

func TestEveryOrderOfTheProof(t *testing.T) {
	for _, c := range []proofCase{{false, false, 4}, {true, false, 4}, {false, true, 4}, {true, true, 4}} {
		ends := map[[2]uint8]bool{}
		states := search(t, proofWorld{}, func(w proofWorld, yield func(string, proofWorld)) error {
			final := !c.next(w, yield)
			if final {
				ends[[2]uint8{uint8(w.dialler), uint8(w.listener)}] = true
			}
			return c.check(w, final)
		})
		t.Logf("%+v: %d states", c, states)
		assert.True(t, ends[[2]uint8{uint8(declined), uint8(released)}])
		assert.Equal(t, !c.elsewhere, ends[[2]uint8{uint8(proved), uint8(verified)}])
		assert.Equal(t, !c.elsewhere && !c.vouched, ends[[2]uint8{uint8(spoiled), uint8(discarded)}])
	}
}

func TestGoldenProofBytes(t *testing.T) {
	number, secret := random{0: 1, 15: 2}, random{0: 3, 15: 4}
	assert.Equal(t, "01001f90"+"00000000000000000000000000000000", fmt.Sprintf("%x", message{kind: msgExpect, port: 8080}.bytes()))
	assert.Equal(t, "02010000"+"01000000000000000000000000000002", fmt.Sprintf("%x", message{kind: msgExpecting, flag: true, value: number}.bytes()))
	assert.Equal(t, [8]event{1, 2, 3, 4, 5, 6, 7, 8}, [8]event{msgExpect, msgExpecting, msgBusy, msgConnected, msgHeld, msgMissing, msgSecret, msgDecline})
	assert.Equal(t, "895344504e0d0a1a"+"03000000000000000000000000000004"+"8f82327b80e7a7c05e20d01f183fba89", fmt.Sprintf("%x", proofBytes(number, secret)))
}

func FuzzMessage(f *testing.F) {
	f.Add(message{kind: msgExpect, port: 1}.bytes())
	f.Add(message{kind: msgSecret, value: random{1}}.bytes())
	f.Add(message{kind: garbled}.bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		var b [messageLen]byte
		copy(b[:], data)
		m := parseMessage(b)
		// A peer must not be able to name the events that only we may find.
		require.True(t, m.kind == garbled || m.kind >= msgExpect && m.kind <= msgDecline)
		require.Equal(t, m, parseMessage([messageLen]byte(m.bytes())))
	})
}

func FuzzProof(f *testing.F) {
	number := random{7}
	right := proofBytes(number, random{9})
	f.Add(right)
	f.Add(right[:20])
	f.Add(proofBytes(random{8}, random{9}))
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, b []byte) {
		e, secret := parseProof(b, number)
		magic := len(b) >= len(proofMagic) && string(b[:len(proofMagic)]) == proofMagic
		switch e {
		case rightProof:
			require.Equal(t, proofBytes(number, secret), b[:proofLen])
		case otherBytes:
			require.False(t, magic, "a proof would reach the program")
		case garbled:
			require.True(t, magic, "a client would be reset")
			require.NotEqual(t, proofBytes(number, random(b[len(proofMagic):])), b[:proofLen])
		default:
			require.Less(t, len(b), proofLen)
		}
	})
}
