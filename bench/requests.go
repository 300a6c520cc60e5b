package main

import (
	"encoding/binary"
	"io"
	"time"
)

const (
	// dialogueTrips makes a request so long that one in a hundred meets the end of a quota.
	dialogueTrips = 12

	// A long request outlasts several of Go's 10 ms time slices. The rest before
	// it lets the server go idle, as one that is not loaded does.
	longComputeTime = 60 * time.Millisecond
	longIdleTime    = 15 * time.Millisecond
)

// compute keeps the processor for d, with no system call and without yielding.
func compute(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
		continue
	}
}

// dialogueLoop's step is several round trips, with work on each reply.
func dialogueLoop(c io.ReadWriter, size int, think time.Duration) loop {
	l := tripLoop(c, size)
	trip := l.step
	l.step = func() error {
		for range dialogueTrips {
			if err := trip(); err != nil {
				return err
			}
			compute(think)
		}
		return nil
	}
	return l
}

// longLoop asks for requests on which the server computes.
func longLoop(c io.ReadWriter, size int) loop {
	request, reply := payload(size), make([]byte, size)
	request[0] = longMark
	return loop{
		wait:   func() error { time.Sleep(longIdleTime); return nil },
		step:   func() error { return roundTrip(c, request, reply) },
		finish: checkEcho(request, reply),
	}
}

// openLoop makes a step due once a period, and times each from when it was due.
// Otherwise a stall would hold back all but one of the requests that it delays.
func openLoop(l loop, period time.Duration) (loop, error) {
	ticker, err := newTicker(period)
	if err != nil {
		return loop{}, err
	}
	var due time.Time
	var owed uint64
	var ticks [8]byte
	l.begin = func() error {
		due, owed = time.Now(), 0
		return restartTicker(ticker, period)
	}
	l.wait = func() error {
		if owed == 0 {
			if _, err := ticker.Read(ticks[:]); err != nil {
				return err
			}
			owed = binary.NativeEndian.Uint64(ticks[:])
		}
		due, owed = due.Add(period), owed-1
		return nil
	}
	l.due = func() time.Time { return due }
	return l, nil
}
