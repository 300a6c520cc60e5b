package companion

// This file has the proof's two state machines. They have no clock and do no I/O. Each
// step gives the next state and the message to send, if any.

// An event is what moves a machine on. The first eight are the kinds of message.
type event uint8

const (
	msgExpect event = 1 + iota
	msgExpecting
	msgBusy
	msgConnected
	msgHeld
	msgMissing
	msgSecret
	msgDecline

	garbled // a message, secret or proof that is wrong
	channelBroke
	timedOut

	// These happen to the dialler.
	portChosen
	tcpConnected
	serverSpoke // TCP has bytes to read, or has ended

	// These happen to the listener.
	noRoom // for the connections that come ahead of the companion, or no descriptor
	tcpArrived
	tcpAbsent
	rightProof
	otherBytes // or the end of the TCP stream, with no byte before it
	tcpReset   // with no byte before it
	confirmed
)

type diallerState uint8

const (
	choosing diallerState = iota
	announced
	connecting
	connected
	writing // the proof is written on entering this state

	// The dialler ends in one of these.
	proved   // it confirms, or if the kernel vouches for the listener it resets TCP
	declined // TCP is untouched, and is the connection
	spoiled  // TCP has the proof in it, and must be reset
)

func (s diallerState) step(e event, vouched bool) (diallerState, event) {
	switch {
	case s >= proved:
		return s, 0
	case e == portChosen && (s == choosing || s == connecting):
		return announced, msgExpect
	case e == msgExpecting && s == announced:
		return connecting, 0
	case e == tcpConnected && s == connecting:
		return connected, msgConnected
	case e == msgHeld && s == connected && vouched, e == msgSecret && s == writing:
		return proved, 0
	case e == msgHeld && s == connected:
		return writing, 0
	case s == writing:
		return spoiled, 0
	}
	return declined, msgDecline
}

type listenerState uint8

const (
	waiting listenerState = iota
	expecting
	looking
	holding
	answered // the proof is taken from TCP on entering this state

	// The listener ends in one of these.
	verified
	released  // the TCP connection, if it has come, goes to Accept
	discarded // it is reset
)

func (s listenerState) step(e event, vouched bool) (listenerState, event) {
	switch {
	case s >= verified:
		return s, 0
	case e == msgExpect && s <= expecting:
		return expecting, msgExpecting
	case e == noRoom && s <= looking:
		return released, msgBusy
	case e == msgConnected && s == expecting:
		return looking, 0
	case e == tcpArrived && s == looking:
		return holding, msgHeld
	case e == tcpAbsent && s == looking:
		return released, msgMissing
	case s < holding:
		return released, 0
	case e == confirmed && s == answered, e == tcpReset && s == holding && vouched:
		return verified, 0
	case s == answered:
		return discarded, 0
	}
	// The dialler may have heard Held, so its proof may be on the way. That must never
	// reach a program, even if the channel breaks.
	switch e {
	case channelBroke:
		return holding, 0
	case rightProof:
		if !vouched {
			return answered, msgSecret
		}
	case msgDecline, otherBytes, timedOut:
		return released, 0
	}
	return discarded, 0
}

// failure returns the reason for a proof that the event has ended.
func (e event) failure() Failure {
	switch e {
	case msgMissing, serverSpoke, tcpAbsent:
		return NotHeld
	case msgBusy, noRoom:
		return Busy
	case timedOut, channelBroke:
		return NoAnswer
	case msgDecline, otherBytes, tcpReset:
		return Declined
	}
	return BadMessage
}
