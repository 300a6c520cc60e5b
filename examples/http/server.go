package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// maxBytes bounds the work that one request can cause.
	maxBytes  = 1 << 30
	sumHeader = "X-Sha256"
)

type connKey struct{}

// transportOf asks anew for each request, since a connection can move between RDMA and TCP.
func transportOf(r *http.Request) sdp.Transport {
	return sdp.TransportOf(r.Context().Value(connKey{}).(net.Conn))
}

func runServer(address string, logger *log.Logger) error {
	ln, err := sdp.Listen("tcp", address) // was net.Listen
	if err != nil {
		return err
	}
	logger.Println("listening on", ln.Addr())
	return newServer(logger).Serve(ln)
}

// newServer needs package sdp only to tell which transport a request came by.
func newServer(logger *log.Logger) *http.Server {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "hello over", transportOf(r))
	})
	mux.HandleFunc("GET /bytes", serveBytes)

	return &http.Server{
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, c)
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			logger.Println(transportOf(r), r.RemoteAddr, r.Method, r.URL)
			mux.ServeHTTP(w, r)
		}),
		ReadHeaderTimeout: time.Minute,
	}
}

// serveBytes answers /bytes?n=SIZE, with the body's SHA-256 in a header.
func serveBytes(w http.ResponseWriter, r *http.Request) {
	n, err := strconv.ParseInt(r.URL.Query().Get("n"), 10, 64)
	if err != nil || n < 0 || n > maxBytes {
		http.Error(w, fmt.Sprint("n must be a number of bytes from 0 to ", maxBytes), http.StatusBadRequest)
		return
	}
	sum := sha256.New()
	_, _ = io.Copy(sum, pattern(n)) // neither side can fail
	w.Header().Set(sumHeader, fmt.Sprintf("%x", sum.Sum(nil)))
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Length", strconv.FormatInt(n, 10))
	_, _ = io.Copy(w, pattern(n)) // fails only if the client has gone
}

// pattern is the same on every run but never repeats, so misplaced bytes show.
func pattern(n int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{}), n)
}
