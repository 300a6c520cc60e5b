package agent

import (
	"fmt"
	"net"
	"sync/atomic"
)

var listeners table[*Listener]

// acceptFailure is the error that ended a Serve. Measure reports it.
var acceptFailure atomic.Pointer[error]

// A Listener is one of the agent's listeners.
type Listener struct {
	net.Listener
	endpoint Endpoint
	queue    chan accepted // nil until AcceptAll
	count    atomic.Int64  // of the connections that AcceptAll has taken
}

type accepted struct {
	conn net.Conn
	err  error
}

// ListenerOf returns a listener, for a command that is defined in a test package.
func ListenerOf(id ID) *Listener { return listeners.get(id) }

// Next returns the next connection, which must be on the endpoint's transport.
func (l *Listener) Next() (net.Conn, error) {
	if l.queue == nil {
		return l.endpoint.Checked(l.Accept())
	}
	next := <-l.queue
	return l.endpoint.Checked(next.conn, next.err)
}

// Serve accepts in the background, and handles each connection in a goroutine.
func Serve(ln net.Listener, handle func(net.Conn)) {
	go func() {
		for {
			c, err := ln.Accept()
			if err != nil {
				acceptFailure.Store(&err)
				return
			}
			go handle(c)
		}
	}()
}

// DefineServer adds a command that calls Serve on a listener.
func DefineServer(name string, handle func(net.Conn)) Command[ID, None] {
	return DefineAction(name, func(id ID) error {
		Serve(ListenerOf(id), handle)
		return nil
	})
}

// Listening describes a new listener.
type Listening struct {
	ID      ID
	Address string
}

func addListener(ln net.Listener, e Endpoint, err error) (Listening, error) {
	if err != nil {
		return Listening{}, err
	}
	return Listening{listeners.add(&Listener{Listener: ln, endpoint: e}), ln.Addr().String()}, nil
}

// The commands for listeners.
var (
	// Listen listens with package sdp.
	Listen = Define("Listen", func(e Endpoint) (Listening, error) {
		ln, err := e.Listen()
		return addListener(ln, e, err)
	})

	// ListenPlain listens with package net.
	ListenPlain = Define("ListenPlain", func(e Endpoint) (Listening, error) {
		ln, err := net.Listen(e.Network, e.Address)
		return addListener(ln, e, err)
	})

	// Accept takes a listener's next connection.
	Accept = Define("Accept", func(id ID) (Conn, error) { return addConn(ListenerOf(id).Next()) })

	// AcceptAll accepts whatever comes from now on and queues it for Accept, so
	// that Accepted also counts connections that the test did not expect.
	AcceptAll = DefineAction("AcceptAll", func(id ID) error {
		l := ListenerOf(id)
		l.queue = make(chan accepted, 1024)
		go func() {
			c, err := l.Accept()
			for ; err == nil; c, err = l.Accept() {
				l.count.Add(1)
				l.queue <- accepted{conn: c}
			}
			l.queue <- accepted{err: err}
		}()
		return nil
	})

	// Accepted returns how many connections AcceptAll has taken.
	Accepted = Define("Accepted", func(id ID) (int64, error) { return ListenerOf(id).count.Load(), nil })

	// Echo serves a listener with EchoConn.
	Echo = DefineServer("Echo", EchoConn)

	// ExchangeAndClose accepts so many connections on the latest listener, and runs
	// one round of Flow.ExchangeAndClose on each.
	ExchangeAndClose = DefineAction("ExchangeAndClose", func(rounds int) error {
		for round := range rounds {
			c, err := ListenerOf(Latest).Next()
			if err == nil {
				err = NewFlow(c).ExchangeAndClose(round)
			}
			if err != nil {
				return fmt.Errorf("round %d: %w", round, err)
			}
		}
		return nil
	})

	// CloseListener closes a listener.
	CloseListener = DefineAction("CloseListener", func(id ID) error { return ListenerOf(id).Close() })
)
