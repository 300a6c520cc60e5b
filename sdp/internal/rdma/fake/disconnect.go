package fake

import (
	"syscall"

	"github.com/sdpnet/sdpnet/verbs"
)

// Disconnect moves the queue pair to the error state even if it returns an error. As
// on Linux, the error is EINVAL if there never was a connection, and on iWARP also if
// the connection has ended.
func (i *id) Disconnect() error {
	i.host.command("Disconnect")
	return i.do("Disconnect", func() error {
		i.withQP(func(q *qp) {
			q.knownFailed = "our own Disconnect"
			q.fail()
		})
		switch i.state {
		case established:
			i.sendWithRetries(disconnecting, i.sendDisconnect, func() { i.ended(-int(syscall.ETIMEDOUT)) })
			return nil
		case accepting, replied: // the peer hears when the id is closed
			return nil
		case peerDisconnected:
			i.notifyPeerOfClose()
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
			p.recvDisconnect()
			if p.state == disconnected {
				i.ended(0)
			}
		}
		return
	}
	// The peer's id has gone, so its kernel answers.
	if to := i.host.net.owners[canonical(i.remote.Addr())]; to.dev != nil && i.host.reaches(to.host) {
		i.ended(0)
	}
}

// recvDisconnect handles the peer's disconnect request. The reply waits for the program's
// own Disconnect or Close. So does the queue pair, except under Options.PostAfterError.
func (i *id) recvDisconnect() {
	switch i.state {
	case replied, accepting, established:
		if i.host.opts.PostAfterError != 0 {
			i.withQP((*qp).fail)
		}
		i.enter(peerDisconnected)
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

// unlinkPeer separates the id from its peer, and returns the peer if a last message
// would reach it.
func (i *id) unlinkPeer() *id {
	p := i.reachablePeer()
	if i.peer != nil {
		i.peer.peer, i.peer = nil, nil
	}
	return p
}

// notifyPeerOfClose tells the peer that the id is being destroyed. The message is not
// retransmitted.
func (i *id) notifyPeerOfClose() {
	switch p := i.unlinkPeer(); {
	case p == nil:
	case p.state == requested: // it gets no event before Accept, which then fails
		p.enter(withdrawn)
	case p.state == disconnecting || p.state == peerDisconnected:
		p.recvDisconnect()
	case i.state == connecting:
		p.rejected(timedOut, nil)
	case p.state == established && i.host.opts.IWARP:
		p.recvDisconnect()
	case i.state == requested || i.state == accepting || i.state == replied:
		if p.state == replied {
			p.dropEvents()
		}
		p.rejected(dropped, nil)
	default:
		p.recvDisconnect()
	}
}
