package fake

import (
	"syscall"

	"github.com/sdpnet/sdpnet/verbs"
)

// Disconnect fails the queue pair whatever it returns. As on Linux, the error is
// EINVAL if there never was a connection, and on iWARP also if it has ended.
func (i *id) Disconnect() error {
	return i.do("Disconnect", func() error {
		i.withQP(func(q *qp) {
			q.knownFailed = "our own Disconnect"
			q.fail()
		})
		switch i.state {
		case established:
			i.persist(disconnecting, i.sendDisconnect, func() { i.ended(-int(syscall.ETIMEDOUT)) })
			return nil
		case accepting, replied: // the peer hears when the id is closed
			return nil
		case hungUpOn:
			i.takeLeave()
			i.enter(disconnected)
			fallthrough
		case disconnecting, disconnected:
			if !i.host.opts.IWARP {
				return nil
			}
		default:
		}
		return failure("Disconnect of an id that is "+string(i.state), syscall.EINVAL)
	})
}

func (i *id) sendDisconnect() {
	if i.peer != nil {
		if p := i.reachablePeer(); p != nil {
			p.hearDisconnect()
			if p.state == disconnected {
				i.ended(0)
			}
		}
		return
	}
	// The peer's id has gone, so its kernel answers.
	if to := i.host.net.owners[bare(i.remote.Addr())]; to.dev != nil && i.host.reaches(to.host) {
		i.ended(0)
	}
}

// hearDisconnect leaves the queue pair alone and sends no answer: both wait for
// the program's own Disconnect or Close.
func (i *id) hearDisconnect() {
	switch i.state {
	case replied, accepting, established:
		i.enter(hungUpOn)
		i.report(verbs.EventDisconnected, 0, nil)
	case disconnecting:
		i.ended(0)
	default:
	}
}

func (i *id) ended(status int) {
	i.enter(disconnected)
	i.report(verbs.EventDisconnected, status, nil)
}

// part unlinks the id from its peer, and returns that if it can hear a last message.
func (i *id) part() *id {
	p := i.reachablePeer()
	if i.peer != nil {
		i.peer.peer, i.peer = nil, nil
	}
	return p
}

// takeLeave tells the peer that the id is going. The message is not repeated.
func (i *id) takeLeave() {
	switch p := i.part(); {
	case p == nil:
	case p.state == requested: // it gets no event before Accept, which then fails
		p.enter(withdrawn)
	case p.state == disconnecting || p.state == hungUpOn:
		p.hearDisconnect()
	case i.state == connecting:
		p.rejected(gaveUp, nil)
	case p.state == established && i.host.opts.IWARP:
		p.hearDisconnect()
	case i.state == requested || i.state == accepting || i.state == replied:
		if p.state == replied {
			p.dropEvents()
		}
		p.rejected(dropped, nil)
	default:
		p.hearDisconnect()
	}
}
