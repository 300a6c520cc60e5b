// Package guests boots two Soft-RoCE guests for a test that stays outside them, on
// Linux, and runs commands in them.
//
// The commands go to an agent in each guest, so the test's TestMain must call
// agent.Main. They travel through a shared folder, which still works when the link
// between the guests is cut.
package guests
