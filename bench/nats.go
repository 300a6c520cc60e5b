package main

import (
	"errors"
	"fmt"
	"net"

	"github.com/nats-io/nats.go"
)

const natsSubject = "bench"

// A natsDialer checks each connection's transport.
type natsDialer struct{ via path }

func (d natsDialer) Dial(_, address string) (net.Conn, error) { return d.via.dial(address) }

// natsLoop makes two connections: one sends, and the server passes its messages to the other.
func (j job) natsLoop() (l loop, release func(), err error) {
	var conns [2]*nats.Conn
	for i := range conns {
		if conns[i], err = nats.Connect(j.Addresses[0], nats.SetCustomDialer(natsDialer{j.Via}), nats.NoReconnect()); err != nil {
			return loop{}, nil, err
		}
	}
	sender, receiver := conns[0], conns[1]
	newLoop := natsPublishLoop
	if j.Kind == natsRequests {
		newLoop = natsRequestLoop
	}
	l, handler := newLoop(sender, payload(j.Size))
	subscription, err := receiver.Subscribe(natsSubject, handler)
	if err != nil {
		return loop{}, nil, err
	}
	// Past its limits the library would drop messages.
	return l, func() { sender.Close(); receiver.Close() }, errors.Join(subscription.SetPendingLimits(-1, -1), receiver.Flush())
}

func natsRequestLoop(sender *nats.Conn, request []byte) (loop, nats.MsgHandler) {
	reply := make([]byte, len(request))
	step := func() error {
		m, err := sender.Request(natsSubject, request, runGrace)
		if err == nil {
			copy(reply, m.Data)
		}
		return err
	}
	return loop{step: step, finish: checkEcho(request, reply)}, func(m *nats.Msg) {
		_ = m.Respond(m.Data) // the sender checks what arrives
	}
}

// natsPublishLoop ends each flood with a request, which the subscriber answers with its count.
func natsPublishLoop(sender *nats.Conn, message []byte) (loop, nats.MsgHandler) {
	l := loop{
		untimed: true,
		step:    func() error { return sender.Publish(natsSubject, message) },
		finish: func(steps int) error {
			m, err := sender.Request(natsSubject, nil, runGrace)
			if sent := fmt.Sprint(steps * len(message)); err == nil && string(m.Data) != sent {
				return fmt.Errorf("%s bytes arrived of %s sent", m.Data, sent)
			}
			return err
		},
	}
	var total int
	return l, func(m *nats.Msg) {
		if total += len(m.Data); m.Reply != "" {
			_ = m.Respond(fmt.Append(nil, total)) // the sender checks what arrives
			total = 0
		}
	}
}
