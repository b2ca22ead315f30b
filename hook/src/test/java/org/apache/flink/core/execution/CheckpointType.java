package org.apache.flink.core.execution;

/** A stub of the class that the hook loads by name. */
public enum CheckpointType { CONFIGURED }
