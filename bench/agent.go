package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"
)

// An agent starts servers in one guest of a pair, for the benchmark in the other. Each
// server has a TCP connection to it, which is silent while the server runs, so the agent sleeps
// through every turn. It runs whatever it is asked to, and so listens only on the guests' private wire.
type agent struct{ netip.AddrPort }

// agentPort is outside the range from which the kernel chooses the servers' ports.
const agentPort = 7470

// An agentRequest asks for one server: ours or a tool's.
type agentRequest struct {
	Job  *job
	Tool *toolServer
}

// An agentReply says that the server listens. A second one says that it has ended.
type agentReply struct {
	Addresses []string
	Err       string
}

// serveAsAgent returns when the listener is closed and every server has ended.
func serveAsAgent(ctx context.Context, ln net.Listener) error {
	var servers sync.WaitGroup
	defer servers.Wait()
	for {
		c, err := ln.Accept()
		if err != nil {
			return err
		}
		servers.Go(func() {
			defer c.Close()
			var last agentReply
			if err := runForPeer(ctx, c); err != nil {
				last.Err = err.Error()
			}
			_ = json.NewEncoder(c).Encode(last) // the other end reports a reply that is lost
		})
	}
}

// runForPeer runs a server until the other end stops writing.
func runForPeer(ctx context.Context, c net.Conn) error {
	var request agentRequest
	if err := json.NewDecoder(c).Decode(&request); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	addresses, end, err := request.start(ctx, cancel)
	if err != nil {
		return err
	}
	// A server that fails is reported at once, since its client may never notice.
	defer context.AfterFunc(ctx, func() { _ = c.SetReadDeadline(time.Now()) })()
	if err = json.NewEncoder(c).Encode(agentReply{Addresses: addresses}); err == nil {
		_, err = io.Copy(io.Discard, c)
	}
	if err != nil {
		cancel()
	}
	return end()
}

func (r agentRequest) start(ctx context.Context, failed func()) (addresses []string, end func() error, err error) {
	switch {
	case r.Tool != nil:
		wait, err := r.Tool.start(ctx, failed)
		return nil, func() error { _, err := wait(); return err }, err
	case r.Job == nil:
		return nil, nil, errors.New("the request names no server")
	}
	server, err := startWorker(ctx, serverRole, *r.Job, failed)
	if err != nil {
		return nil, nil, err
	}
	if addresses, err = answerOf[[]string](server); err != nil {
		return nil, nil, errors.Join(err, server.end())
	}
	return addresses, server.end, nil
}

// await returns once the agent listens, since both guests start at the same time.
func (a agent) await(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, runGrace)
	defer cancel()
	for {
		c, err := a.dial(ctx)
		if err == nil {
			return c.Close()
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func (a agent) dial(ctx context.Context) (*net.TCPConn, error) {
	dialer := net.Dialer{KeepAlive: -1}
	return dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, a.AddrPort)
}

// A remoteServer is one that an agent runs.
type remoteServer struct {
	conn      *net.TCPConn
	addresses []string
	ended     chan error
}

// start returns once the server listens. It calls failed if the server ends badly.
func (a agent) start(ctx context.Context, request agentRequest, failed func()) (*remoteServer, error) {
	c, err := a.dial(ctx)
	if err != nil {
		return nil, err
	}
	// The reset tells the agent to kill the server, where an orderly end has it wait.
	abort := func() { _ = errors.Join(c.SetLinger(0), c.Close()) }
	stop := context.AfterFunc(ctx, abort)
	replies := json.NewDecoder(c)
	s := &remoteServer{conn: c, ended: make(chan error, 1)}
	if err = json.NewEncoder(c).Encode(request); err == nil {
		s.addresses, err = nextReply(replies)
	}
	if err != nil {
		stop()
		abort()
		return nil, err
	}
	go func() {
		_, err := nextReply(replies)
		stop()
		if err != nil {
			failed()
		}
		s.ended <- err
	}()
	return s, nil
}

func nextReply(replies *json.Decoder) (addresses []string, err error) {
	var reply agentReply
	if err := replies.Decode(&reply); err != nil {
		return nil, fmt.Errorf("the other guest gave no answer: %w", err)
	}
	if reply.Err != "" {
		return nil, fmt.Errorf("in the other guest: %s", reply.Err)
	}
	return reply.Addresses, nil
}

// end waits for the server to exit.
func (s *remoteServer) end() error {
	defer s.conn.Close()
	_ = s.conn.CloseWrite() // if the connection is broken, ended says why
	return <-s.ended
}
