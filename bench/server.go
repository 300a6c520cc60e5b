package main

import (
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

// startServing returns the server's addresses. It serves until the process ends.
func (j job) startServing(failed chan<- error) ([]string, error) {
	if j.Via == viaRing {
		name, err := createShared(ringPairSize)
		if err != nil {
			return nil, err
		}
		memory, err := mapShared(name, ringPairSize)
		if err != nil {
			return nil, err
		}
		go j.answer(newRingEnd(memory, 0), failed)
		return []string{name}, nil
	}
	var addresses []string
	for n := range j.listeners() {
		ln, err := j.Via.listen(j.Host, n, j.backlog())
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, ln.Addr().String())
		go func() { failed <- j.serve(ln, failed) }()
	}
	return addresses, nil
}

func (w workload) serve(ln net.Listener, failed chan<- error) error {
	switch w.Kind {
	case httpGets:
		body, length := payload(w.Size), strconv.Itoa(w.Size)
		return http.Serve(ln, http.HandlerFunc(func(rw http.ResponseWriter, _ *http.Request) {
			rw.Header().Set("Content-Type", "application/octet-stream")
			rw.Header().Set("Content-Length", length)
			_, _ = rw.Write(body) // the client checks what arrives
		}))
	case stalledDials:
		defer ln.Close() // which also keeps the collector from closing it
		select {}
	case grpcCalls:
		server := grpc.NewServer()
		healthpb.RegisterHealthServer(server, health.NewServer())
		return server.Serve(ln)
	}
	for {
		c, err := ln.Accept()
		if err != nil {
			return err
		}
		go w.answer(c, failed)
	}
}

func (w workload) answer(c io.ReadWriteCloser, failed chan<- error) {
	defer c.Close()
	var err error
	switch w.Kind {
	case dialsInTurn:
		return
	case mostlyIdle:
		_ = w.echo(c, make([]byte, w.Size)) // the client ends it with a reset, and reports any earlier failure
		return
	case oneWay:
		err = count(c, make([]byte, w.Read))
	default:
		err = w.echo(c, make([]byte, w.Size))
	}
	if err != io.EOF {
		failed <- err
	}
}

func (w workload) echo(c io.ReadWriter, message []byte) error {
	for {
		if _, err := io.ReadFull(c, message); err != nil {
			return err
		}
		if w.Think > 0 {
			compute(w.Think)
		} else if w.Load == longRequests && message[0] == longMark {
			compute(longComputeTime)
		}
		if _, err := c.Write(message); err != nil {
			return err
		}
	}
}

// count answers the last byte of each stream with the number that came before it.
func count(c io.ReadWriter, buf []byte) error {
	var total uint64
	for {
		n, err := c.Read(buf)
		if err != nil {
			return err
		}
		total += uint64(n)
		if n > 0 && buf[n-1] == lastByte {
			if err := binary.Write(c, binary.BigEndian, total-1); err != nil {
				return err
			}
			total = 0
		}
	}
}
