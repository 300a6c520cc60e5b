package shm

import "github.com/sdpnet/sdpnet/internal/conntable"

// Publish implements transport.Publisher. It leaves the queues out, since a peer fills and drains the
// rings without this process running. sdpctl works them out from the byte counts of the two ends.
func (c *conn) Publish(row *conntable.Row) {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.gauges = nil; row != nil {
		w.gauges = &row.Stream // Nothing has been written, so there are no stalls yet.
	}
}
