//go:build unix

// Command restart is an HTTP server that restarts without failing a request, and without
// leaving its clients on TCP.
//
//	restart :8080
//
// SIGHUP has it start its own program again and pass the socket on. SIGTERM has it finish its
// requests and exit. It also takes its socket from systemd.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

// A successor gets the socket as descriptor 3, as a service does from systemd. On descriptor 4 it
// writes a byte when it is listening, and closes that when it has every transport.
const (
	successorVariable = "RESTART_SUCCESSOR"
	patience          = 30 * time.Second
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: restart ADDRESS")
		os.Exit(2)
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(address string) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGTERM, os.Interrupt)
	ln, err := listen(address)
	if err != nil {
		return err
	}
	var conns sync.WaitGroup
	server := newServer(&conns)
	served := make(chan error, 1)
	go func() { served <- server.Serve(ln) }()
	if os.Getenv(successorVariable) != "" {
		reportToPredecessor(ln)
	}
	fmt.Println("process", os.Getpid(), "serves", ln.Addr())

	for stopped := false; !stopped; {
		select {
		case err := <-served:
			return err
		case s := <-signals:
			if s != syscall.SIGHUP {
				stopped = ln.Close() == nil
			} else if err := handOver(ln); err != nil {
				log.Println("no restart:", err)
			} else {
				stopped = true
			}
		}
	}

	// Serve goes on until it has accepted the clients that were waiting. Server.Shutdown would drop
	// those whose first request has yet to be read, so each is left to finish one.
	<-served
	server.SetKeepAlivesEnabled(false)
	defer time.AfterFunc(patience, func() { _ = server.Close() }).Stop()
	conns.Wait()
	return nil
}

func listen(address string) (*sdp.Listener, error) {
	var ln net.Listener
	var err error
	if os.Getenv(successorVariable) != "" || os.Getenv("LISTEN_PID") == fmt.Sprint(os.Getpid()) {
		socket := os.NewFile(3, "socket")
		defer socket.Close()
		ln, err = sdp.FileListener(socket)
	} else {
		ln, err = sdp.Listen("tcp", address)
	}
	if ln, ok := ln.(*sdp.Listener); ok || err != nil {
		return ln, err
	}
	return nil, errors.New("descriptor 3 is not a TCP socket")
}

// handOver starts a successor, and closes ln once that is listening. It returns when the
// successor has every transport, since clients that came back sooner would get TCP.
func handOver(ln *sdp.Listener) error {
	socket, err := ln.File()
	if err != nil {
		return err
	}
	defer socket.Close()
	reports, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer reports.Close()
	successor := exec.Command(os.Args[0], os.Args[1:]...)
	successor.Env = append(os.Environ(), successorVariable+"=1")
	successor.Stdout, successor.Stderr, successor.ExtraFiles = os.Stdout, os.Stderr, []*os.File{socket, w}
	if err := errors.Join(successor.Start(), w.Close(), reports.SetDeadline(time.Now().Add(patience))); err != nil {
		return err
	}
	if _, err := reports.Read(make([]byte, 1)); err != nil {
		_ = successor.Process.Kill()
		return fmt.Errorf("the successor never listened: %w", errors.Join(err, successor.Wait()))
	}
	_ = ln.Close()
	_, _ = io.Copy(io.Discard, reports)
	return nil
}

func reportToPredecessor(ln *sdp.Listener) {
	predecessor := os.NewFile(4, "predecessor")
	defer predecessor.Close()
	_, _ = predecessor.Write([]byte{1})
	deadline := time.Now().Add(patience)
	for _, t := range []sdp.Transport{sdp.SharedMemory, sdp.RDMA} {
		for errors.Is(ln.TransportErr(t), syscall.EADDRINUSE) && time.Now().Before(deadline) {
			time.Sleep(10 * time.Millisecond)
		}
	}
}

type connKey struct{}

// newServer counts its open connections in conns.
func newServer(conns *sync.WaitGroup) *http.Server {
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, "process", os.Getpid(), "over", sdp.TransportOf(r.Context().Value(connKey{}).(net.Conn)))
		}),
		ConnContext: func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				conns.Add(1)
			case http.StateClosed, http.StateHijacked:
				conns.Done()
			}
		},
		ReadHeaderTimeout: time.Minute,
	}
}
