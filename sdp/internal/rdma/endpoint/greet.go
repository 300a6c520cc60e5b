package endpoint

import "time"

// firstGreeting is far longer than a round trip, so most connections never send a probe for it.
const firstGreeting = 20 * time.Millisecond

// ProbeUntil sends probes, at pauses that double, until heard reports true or the acceptor
// must have given up. It is for a dialler on iWARP. Software iWARP sends its reply before it starts to
// watch the socket, so what comes at once lies unread there until more follows.
func (e *Endpoint) ProbeUntil(heard func() bool) { e.probeAfter(firstGreeting, heard) }

func (e *Endpoint) probeAfter(pause time.Duration, heard func() bool) {
	e.after(pause, func() {
		if e.Poll(); e.state >= down || heard() {
			return
		}
		if e.Check(e.handler.Probe()); pause < e.group.HandshakeTimeout/2 {
			e.probeAfter(2*pause, heard)
		}
	})
}
